"""Single tensors as an adapter changes them. Each slice is worked out in float32 as it is read."""

from collections.abc import Mapping

import torch
from torch import Tensor

from loaders.tensors.sources import Source
from parallel.placement import Index

Place = tuple[Source, str]  # a tensor: its source, and its name there
_ROWS_AT_ONCE = 1024


def _read(place: Place, *index: slice | int) -> Tensor:
    source, name = place
    return source.read(name, index).float()


class Changed(Source):
    """The tensor `base`, under the same name, as the adapter's tensors `parts` change it."""

    def __init__(self, base: Place, parts: Mapping[str, Place], scale: float = 1.0) -> None:
        self.base, self.parts, self.scale = base, parts, scale
        source, name = base
        self.tensors = {name: source.tensors[name]}

    @property
    def place(self) -> Place:
        return self, self.base[1]


class LoraBias(Changed):
    def read(self, name: str, index: Index = ()) -> Tensor:
        return _read(self.base, *index) + self.scale * _read(self.parts["B.bias"], *index)


class LoraWeight(Changed):
    """Plus `scale * B @ A`, which is `[out, in]`. DoRA then gives each output's row its magnitude."""

    transposed = False

    def read(self, name: str, index: Index = ()) -> Tensor:
        rows, columns = (*index, slice(None), slice(None))[:2][:: -1 if self.transposed else 1]
        assert isinstance(rows, slice)
        assert isinstance(columns, slice)
        weight = self._sum(rows, columns)
        if "magnitude_vector" in self.parts:
            # A row's length needs all its columns, those of other ranks too.
            start, stop, _ = rows.indices(self.tensors[name].shape[1 if self.transposed else 0])
            runs = [slice(at, min(at + _ROWS_AT_ONCE, stop)) for at in range(start, stop, _ROWS_AT_ONCE)]
            lengths = torch.cat([self._sum(run, slice(None)).norm(dim=1) for run in runs])
            weight *= (_read(self.parts["magnitude_vector"], rows) / lengths)[:, None]
        return weight.T if self.transposed else weight

    def _sum(self, rows: slice, columns: slice) -> Tensor:
        base = _read(self.base, columns, rows).T if self.transposed else _read(self.base, rows, columns)
        b, a = _read(self.parts["B.weight"], rows), _read(self.parts["A.weight"], slice(None), columns)
        return torch.addmm(base, b, a, alpha=self.scale)


class LoraStack(Changed):
    """Experts plus their LoRAs. A has each expert's rows together, and B interleaves their columns."""

    transposed = False

    def read(self, name: str, index: Index = ()) -> Tensor:
        each, *sides = (*index, *[slice(None)] * 3)[:3]
        rows, columns = sides[::-1] if self.transposed else sides
        count = self.tensors[name].shape[0]
        a = _read(self.parts["A.weight"], slice(None), columns).unflatten(0, (count, -1))
        b = _read(self.parts["B.weight"], rows).unflatten(1, (-1, count)).movedim(2, 0)
        change = self.scale * (b[each] @ a[each])
        return _read(self.base, each, *sides) + (change.mT if self.transposed else change)


class TransposedLoraStack(LoraStack):
    transposed = True


class TransposedLoraWeight(LoraWeight):
    transposed = True


class TokenRows(Changed):
    """A table whose `rows` are replaced."""

    def __init__(self, base: Place, rows: list[int], values: Place) -> None:
        super().__init__(base, {"values": values})
        self.rows = rows

    def read(self, name: str, index: Index = ()) -> Tensor:
        span, *rest = index or (slice(None),)
        assert isinstance(span, slice)
        taken = range(self.tensors[name].shape[0])[span]
        table, values = _read(self.base, *index).clone(), _read(self.parts["values"], slice(None), *rest)
        for row, value in zip(self.rows, values, strict=True):
            if row in taken:
                table[taken.index(row)] = value
        return table
