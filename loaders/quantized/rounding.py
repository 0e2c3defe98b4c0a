"""Quantising plain weights as they are read. A group's codes depend on that group alone."""

from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.names import Inventory
from loaders.quantized.layer import Scheme
from loaders.quantized.sources import CodedMatrix, CodedStack, in_pieces
from loaders.quantized.weight import Code, Quantized, ceil_div
from loaders.tensors.sources import Joined, Source, Stored


def _scheme(width: int, group: int) -> Scheme:
    fields = 4 if width == 4 else 8
    code = Code(
        fields, scale_dtype=torch.bfloat16, width=width if width != fields else None, zero=2 ** (width - 1)
    )
    return Scheme.of(code, group)


# For layers, and for the embedding and the head, which suffer most from 4 bits.
SCHEMES = {"int8": (_scheme(8, 64), _scheme(8, 64)), "int4": (_scheme(4, 32), _scheme(6, 32))}
# Where a group's extreme value may lie, as a share of the range's longer side. The least error decides.
_REACHES = {4: (1.0, 0.94, 1.06, 0.88), 6: (1.0,), 8: (1.0,)}


def rounded(source: Source, schemes: Mapping[str, Scheme], inventory: Inventory) -> Joined:
    """`source`, which has the model's keys, with those in `schemes` quantised."""
    transposed = {form.key for forms in inventory.needs for form in forms if form.transposed}
    places: dict[str, tuple[Source, str]] = {key: (source, key) for key in source.tensors}
    for key in places.keys() & schemes.keys():
        kind = _Stack if len(source.tensors[key].shape) == 3 else _Matrix
        places[key] = (kind(source, key, schemes[key], key in transposed), "weight")
    return Joined(places)


class _Matrix(CodedMatrix):
    def __init__(self, source: Source, key: str, scheme: Scheme, transposed: bool, *expert: int) -> None:
        self.source, self.key, self.scheme = source, key, scheme
        self.transposed, self.expert = transposed, expert
        self.tensors = {"weight": Stored(source.tensors[key].shape[-2:], torch.float32)}

    def quantized(self, rows: range, columns: range) -> Quantized:
        size = self.scheme.columns or 1
        whole = slice(columns.start // size * size, ceil_div(columns.stop, size) * size)
        inputs = self.tensors["weight"].shape[0 if self.transposed else 1]
        sides = slice(rows.start, rows.stop), slice(whole.start, min(whole.stop, inputs))
        values = self.source.read(self.key, (*self.expert, *(sides[::-1] if self.transposed else sides)))
        own = range(columns.start - whole.start, columns.stop - whole.start)
        make = partial(self._rounded, values.T if self.transposed else values, own)
        return in_pieces(make, range(len(rows)), len(own))

    def _rounded(self, values: Tensor, columns: range, rows: range) -> Quantized:
        code, size = self.scheme.code, self.scheme.columns or 1
        values = values[rows.start : rows.stop].float()
        grouped = F.pad(values, (0, -values.shape[1] % size)).unflatten(1, (-1, size))
        levels, scales = _nearest(grouped, self.scheme.bits)
        if not scales.isfinite().all():
            raise CheckpointError(f"{self.key} has values that are not finite, so it cannot be quantised")
        codes = levels.add_(code.zero or 0).flatten(1)[:, columns.start : columns.stop].to(torch.uint8)
        zeros = torch.full(scales.shape, code.zero or 0, dtype=torch.uint8)
        return Quantized(code, codes, torch.arange(columns.start, columns.stop) // size, scales, zeros)


def _nearest(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Levels and scales. A scale's sign puts a group's extreme value on the side with one more level."""
    reach, (low, high) = 2 ** (bits - 1), (groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True))
    extreme = torch.where(high > -low, high, low)

    def levels(scales: Tensor) -> Tensor:
        return (groups / scales.masked_fill(scales == 0, 1)).round_().clamp_(-reach, reach - 1)

    def error(scales: Tensor) -> Tensor:
        # Each term is rounded to an integer, so that the sum is exact in any order, on any machine.
        relative = levels(scales).mul_(scales).sub_(groups).mul_(reach * 64 / extreme)
        return relative.round_().square_().sum(-1, keepdim=True)

    best, *others = ((extreme / (-reach * share)).bfloat16().float() for share in _REACHES[bits])
    least = error(best) if others else best
    for scales in others:
        is_better = (own := error(scales)) < least
        best, least = scales.where(is_better, best), own.where(is_better, least)
    return levels(best), best[..., 0]


class _Stack(CodedStack):
    def __init__(self, source: Source, key: str, scheme: Scheme, transposed: bool) -> None:
        self._matrix = partial(_Matrix, source, key, scheme, transposed)
        self.tensors = {"weight": Stored(source.tensors[key].shape, torch.float32)}

    def expert(self, index: int) -> Source:
        return self._matrix(index)
