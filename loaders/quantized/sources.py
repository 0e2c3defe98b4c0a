"""Sources of one tensor, called "weight", that can give their codes as well as their values."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from loaders.quantized.weight import Quantized, stack_rows
from loaders.tensors.sources import Source, drop_integer_axes, full_index, index_spans
from parallel.placement import Index

_VALUES_AT_ONCE = 2**19  # this many stay in the processor's cache


class CodedMatrix(Source):
    """A quantised matrix. `read` gives its dequantised values."""

    is_transposed = False  # whether `read` gives them as `[in, out]`

    @abstractmethod
    def quantized(self, rows: range, columns: range) -> Quantized:
        """The codes and scales of the outputs `rows` and the inputs `columns`."""

    def read(self, name: str, index: Index = ()) -> Tensor:
        rows, columns = index_spans(index, self.tensors[name].shape)
        if self.is_transposed:
            values = self.quantized(columns, rows).dense().T
        else:
            values = self.quantized(rows, columns).dense()
        return drop_integer_axes(values, index)


class ExpertStack(Source):
    """A stack of experts' matrices that is read an expert at a time."""

    is_transposed = False  # whether the stack has the transpose of each matrix that `expert` gives

    @abstractmethod
    def expert(self, index: int) -> Source: ...

    def read(self, name: str, index: Index = ()) -> Tensor:
        expert_index, rows, columns = full_index(index, 3)
        if isinstance(expert_index, slice):
            experts = range(self.tensors[name].shape[0])[expert_index]
            return torch.stack([self.read(name, (expert, rows, columns)) for expert in experts])
        matrix = self.expert(expert_index)
        if self.is_transposed:
            return matrix.read(name, (columns, rows)).t()
        return matrix.read(name, (rows, columns))


class CodedStack(ExpertStack):
    """A stack in which each expert is a `CodedMatrix`."""


def quantize_in_chunks(quantize: Callable[[range], Quantized], rows: range, width: int) -> Quantized:
    """`quantize(rows)`, worked out for a few rows of `width` values at a time."""
    step = max(_VALUES_AT_ONCE // max(width, 1), 1)
    starts = range(
        0, max(len(rows), 1), step
    )  # with no rows there is still one chunk, which gives the shapes
    return stack_rows([quantize(rows[start : start + step]) for start in starts])
