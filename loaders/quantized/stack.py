"""A quantised stack of experts, read an expert at a time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.quantized.layer import QuantizedLayer, Scheme
from loaders.quantized.sources import CodedStack
from loaders.tensors.sources import Source, Stored
from parallel.placement import Index, Region


class QuantizedStack(CodedStack):
    """The tensors whose names add `suffixes` to `name`, seen as the one tensor "weight".

    `regions` are the parts that the whole model takes. `is_transposed` says how the matrices are stored.
    """

    def __init__(
        self,
        source: Source,
        name: str,
        suffixes: Mapping[str, str],
        scheme: Scheme,
        regions: Sequence[Region],
        is_transposed: bool,
    ) -> None:
        self.source, self.name, self.scheme, self.is_transposed = source, name, scheme, is_transposed
        self.names = {part: name + suffix for part, suffix in suffixes.items()}
        self.count, *shape = regions[0].stored_shape
        for stored in filter(source.tensors.__contains__, self.names.values()):
            if (found := source.tensors[stored].shape)[:1] != (self.count,):
                raise CheckpointError(f"{stored} has shape {list(found)}, but there are {self.count} experts")
        turn = -1 if regions[0].transposed else 1
        self.region = Region.whole(name, shape[::turn], regions[0].transposed)
        self.bands = sum(region.box[0] == 0 for region in regions)  # two, for gate above up
        self.tensors = {"weight": Stored((self.count, *shape[:: -1 if is_transposed else 1]), torch.float32)}
        self.expert(0)  # checks the shapes

    def expert(self, index: int) -> QuantizedLayer:
        own = _Expert(self, index)
        return self.scheme.kind(own, self.name, self.scheme, self.region, self.names, self.bands)


class _Expert(Source):
    """One expert's share of each of a stack's tensors."""

    def __init__(self, stack: QuantizedStack, index: int) -> None:
        self.source, self.index, self.turn = stack.source, index, -1 if stack.is_transposed else 1
        found = {name: self.source.tensors.get(name) for name in stack.names.values()}
        self.tensors = {
            name: Stored(each.shape[1:][:: self.turn], each.dtype) for name, each in found.items() if each
        }

    def read(self, name: str, index: Index = ()) -> Tensor:
        sides = (*index, *[slice(None)] * (len(self.tensors[name].shape) - len(index)))
        part = self.source.read(name, (self.index, *sides[:: self.turn]))
        return part.t() if self.turn < 0 else part
