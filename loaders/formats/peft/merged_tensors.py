"""Single tensors as an adapter changes them. Each slice is worked out in float32 as it is read."""

from collections.abc import Mapping

import torch
from torch import Tensor

from loaders.tensors.sources import Place, Source, full_index
from parallel.placement import Index

_ALL = slice(None)
_ROWS_AT_ONCE = 1024


def _read(place: Place, *index: slice | int) -> Tensor:
    source, name = place
    return source.read(name, index).float()


class MergedTensor(Source):
    """The tensor at `base`, under the same name, as an adapter changes it."""

    def __init__(self, base: Place) -> None:
        self.base = base
        source, name = base
        self.tensors = {name: source.tensors[name]}

    @property
    def place(self) -> Place:
        _, name = self.base
        return self, name


class _LoraTensor(MergedTensor):
    """`parts` are the LoRA's tensors. If `is_transposed`, the base has its matrices as `[in, out]`."""

    def __init__(
        self, base: Place, parts: Mapping[str, Place], scale: float, is_transposed: bool = False
    ) -> None:
        super().__init__(base)
        self.parts = parts
        self.scale = scale
        self.is_transposed = is_transposed


class LoraBias(_LoraTensor):
    def read(self, name: str, index: Index = ()) -> Tensor:
        return _read(self.base, *index) + self.scale * _read(self.parts["B.bias"], *index)


class LoraWeight(_LoraTensor):
    """A matrix plus `scale * B @ A`, which is `[out, in]`. DoRA then rescales each output's row."""

    def read(self, name: str, index: Index = ()) -> Tensor:
        outputs, inputs = full_index(index, 2)
        if self.is_transposed:
            outputs, inputs = inputs, outputs
        assert isinstance(outputs, slice)
        assert isinstance(inputs, slice)
        weight = self._base_plus_lora(outputs, inputs)
        if "magnitude_vector" in self.parts:
            magnitudes = _read(self.parts["magnitude_vector"], outputs)
            weight *= (magnitudes / self._row_norms(name, outputs))[:, None]
        return weight.T if self.is_transposed else weight

    def _base_plus_lora(self, outputs: slice, inputs: slice) -> Tensor:
        base = (
            _read(self.base, inputs, outputs).T if self.is_transposed else _read(self.base, outputs, inputs)
        )
        a = _read(self.parts["A.weight"], _ALL, inputs)
        b = _read(self.parts["B.weight"], outputs)
        return torch.addmm(base, b, a, alpha=self.scale)

    def _row_norms(self, name: str, outputs: slice) -> Tensor:
        """A row's norm needs all its inputs, those of other ranks too, so a few rows are read at a time."""
        output_count = self.tensors[name].shape[1 if self.is_transposed else 0]
        start, stop, _ = outputs.indices(output_count)
        norms = []
        for first in range(start, stop, _ROWS_AT_ONCE):
            rows = slice(first, min(first + _ROWS_AT_ONCE, stop))
            norms.append(self._base_plus_lora(rows, _ALL).norm(dim=1))
        return torch.cat(norms)


class LoraStack(_LoraTensor):
    """A stack of experts plus their LoRAs. A has each expert's rows together; B interleaves their columns."""

    def read(self, name: str, index: Index = ()) -> Tensor:
        index = full_index(index, 3)
        experts, outputs, inputs = index
        if self.is_transposed:
            outputs, inputs = inputs, outputs
        expert_count = self.tensors[name].shape[0]
        a = _read(self.parts["A.weight"], _ALL, inputs).unflatten(0, (expert_count, -1))
        b = _read(self.parts["B.weight"], outputs).unflatten(1, (-1, expert_count)).movedim(2, 0)
        change = self.scale * (b[experts] @ a[experts])
        return _read(self.base, *index) + (change.mT if self.is_transposed else change)


class TokenRows(MergedTensor):
    """An embedding or a head whose `rows` are replaced by those of the tensor at `values`."""

    def __init__(self, base: Place, rows: list[int], values: Place) -> None:
        super().__init__(base)
        self.rows = rows
        self.values = values

    def read(self, name: str, index: Index = ()) -> Tensor:
        rows, columns = full_index(index, 2)
        assert isinstance(rows, slice)
        rows_read = range(self.tensors[name].shape[0])[rows]
        table = _read(self.base, *index).clone()
        for row, values in zip(self.rows, _read(self.values, _ALL, columns), strict=True):
            if row in rows_read:
                table[rows_read.index(row)] = values
        return table
