"""Sources of one tensor, "weight", that can give their codes as well as their values."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from loaders.quantized.weight import Quantized, stacked
from loaders.tensors.sources import Source
from parallel.placement import Index

_VALUES_AT_ONCE = 2**19  # which stay in the processor's cache


class CodedMatrix(Source):
    transposed = False  # whether its values are stored as `[in, out]`

    @abstractmethod
    def quantized(self, rows: range, columns: range) -> Quantized:
        """Some outputs and inputs."""

    def read(self, name: str, index: Index = ()) -> Tensor:
        sides = zip(self.tensors[name].shape, (*index, slice(None), slice(None)), strict=False)
        picked = [range(size)[side] for size, side in sides]
        spans = [range(side, side + 1) if isinstance(side, int) else side for side in picked]
        dense = self.quantized(*spans[::-1]).dense().T if self.transposed else self.quantized(*spans).dense()
        return dense[tuple(0 if isinstance(side, int) else slice(None) for side in picked)]


class CodedStack(Source):
    """Of experts. If `is_transposed`, it has each of their matrices transposed."""

    is_transposed = False

    @abstractmethod
    def expert(self, index: int) -> Source: ...

    def read(self, name: str, index: Index = ()) -> Tensor:
        each, *sides = (*index, *[slice(None)] * 3)[:3]
        if isinstance(each, slice):
            experts = range(self.tensors[name].shape[0])[each]
            return torch.stack([self.read(name, (expert, *sides)) for expert in experts])
        part = self.expert(each).read(name, tuple(sides[::-1] if self.is_transposed else sides))
        return part.t() if self.is_transposed else part


def in_pieces(make: Callable[[range], Quantized], rows: range, width: int) -> Quantized:
    """`make(rows)`, a few rows at a time."""
    step = max(_VALUES_AT_ONCE // max(width, 1), 1)
    return stacked([make(rows[start : start + step]) for start in range(0, max(len(rows), 1), step)])
