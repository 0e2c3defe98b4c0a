"""A rank's parts of the tensors that a save writes, and a snapshot of them."""

import mmap
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from loaders.saving.blocks import Claim, Spans
from loaders.tensors.sources import Stored
from parallel.placement import Index, Region

_SLAB_BYTES = 2**26
_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class SavedPart:
    """A region of the tensor that is stored under the name `region.key`, in `dtype`."""

    region: Region
    dtype: torch.dtype
    read: Callable[[], Tensor]  # gives the region as the model uses it, in any dtype and on any device

    @classmethod
    def of(cls, region: Region, values: Tensor) -> Self:
        return cls(region, values.dtype, lambda: values)

    @cached_property
    def claim(self) -> Claim:
        region = self.region
        spans = tuple(range(side, side + 1) if isinstance(side, int) else side for side in region.box)
        return Claim(region.key, Stored(region.stored_shape, self.dtype), spans)

    def stored_values(self, spans: Spans) -> Tensor:
        """The entries `spans` of the stored tensor, on the CPU. They may share the model's memory."""
        held_spans = self.claim.spans
        held = self.region.orient(self.read()).view([len(span) for span in held_spans])
        values = held[index_within(spans, held_spans)].cpu()
        stored = values.to(self.dtype)
        if stored is not values and stored.isinf().any() and not values.isinf().any():
            raise ValueError(f"{self.region.key} has values too large for {self.dtype}")
        return stored


def index_within(spans: Spans, outer_spans: Spans) -> Index:
    """The index of `spans` in a tensor that holds just `outer_spans`."""
    pairs = zip(spans, outer_spans, strict=True)
    return tuple(slice(span.start - outer.start, span.stop - outer.start) for span, outer in pairs)


class Snapshot:
    """Copies parts into the host's memory, where later steps do not change them.

    Most of a copy's time goes into faults on new pages, so the copies are packed into slabs of huge pages.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")  # the rest of the latest slab

    def take(self, parts: Iterable[SavedPart]) -> list[SavedPart]:
        return [self._copy(part) for part in parts]

    def _copy(self, part: SavedPart) -> SavedPart:
        values = part.read()
        copy = self._allocate(values.nbytes).view(values.dtype).view(values.shape)
        copy.copy_(values)
        return replace(part, read=lambda: copy)

    def _allocate(self, byte_count: int) -> Tensor:
        if byte_count >= len(self._free):
            slab = mmap.mmap(-1, max(byte_count, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # the kernel was built without huge pages
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(slab, dtype=torch.uint8)
        memory = self._free[:byte_count]
        self._free = self._free[byte_count + -byte_count % _ALIGNMENT_BYTES :]
        return memory
