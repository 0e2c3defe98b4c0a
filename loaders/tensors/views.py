"""Sources that show other sources' tensors renamed, sliced, transposed or reshaped."""

from collections.abc import Mapping

import torch
from torch import Tensor

from loaders.tensors.sources import Place, Source, Stored, full_index
from parallel.placement import Index


class Joined(Source):
    """Tensors from several sources, or under other names."""

    def __init__(self, places: Mapping[str, Place]) -> None:
        self.places = dict(places)
        self.tensors = {name: source.tensors[inner_name] for name, (source, inner_name) in places.items()}
        self._last_source: Source | None = None

    def read(self, name: str, index: Index = ()) -> Tensor:
        source, inner_name = self.places[name]
        if self._last_source is not None and self._last_source is not source:
            self._last_source.release()
        self._last_source = source
        return source.read(inner_name, index)


class Sliced(Source):
    """The part `index` of one tensor, under that tensor's name."""

    def __init__(self, source: Source, name: str, index: Index) -> None:
        self.source = source
        self.index = index
        whole = source.tensors[name]
        shape = torch.empty(whole.shape, device="meta")[index].shape
        self.tensors = {name: Stored(tuple(shape), whole.dtype)}

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self.source.read(name)[self.index][index]


class Transposed(Source):
    """One stack of matrices, each transposed, under that tensor's name."""

    def __init__(self, source: Source, name: str) -> None:
        self.source = source
        stored = source.tensors[name]
        count, rows, columns = stored.shape
        self.tensors = {name: Stored((count, columns, rows), stored.dtype)}

    def read(self, name: str, index: Index = ()) -> Tensor:
        matrices, rows, columns = full_index(index, 3)
        values = self.source.read(name, (matrices, columns, rows))
        has_both_axes = isinstance(rows, slice) and isinstance(columns, slice)
        return values.mT if has_both_axes else values


class Reshaped(Source):
    """One tensor in another shape, under that tensor's name."""

    def __init__(self, source: Source, name: str, shape: tuple[int, ...]) -> None:
        self.source = source
        self.tensors = {name: Stored(shape, source.tensors[name].dtype)}

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self.source.read(name).reshape(self.tensors[name].shape)[index]
