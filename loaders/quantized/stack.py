"""A quantised stack of experts, read an expert at a time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.quantized.layer import QuantizedLayer, Scheme
from loaders.quantized.sources import CodedStack
from loaders.tensors.sources import Source, Stored, full_index
from parallel.placement import Index, Region


class QuantizedStack(CodedStack):
    """The tensors whose names add `suffixes` to `name`, seen as the one tensor "weight".

    `regions` are those that the whole model takes of the stack. If `is_transposed`, this checkpoint has the
    transposes of the matrices that the regions describe.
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
        self.source = source
        self.name = name
        self.scheme = scheme
        self.is_transposed = is_transposed
        self.part_names = {part: name + suffix for part, suffix in suffixes.items()}
        expert_count, rows, columns = regions[0].stored_shape
        for part_name in self.part_names.values():
            stored = source.tensors.get(part_name)
            if stored and stored.shape[:1] != (expert_count,):
                raise CheckpointError(
                    f"{part_name} has shape {list(stored.shape)}, but there are {expert_count} experts"
                )
        self.expert_region = Region(
            name, (rows, columns), (range(rows), range(columns)), regions[0].transposed
        )
        # Expert 0 has a region for each layer that the stack fuses, such as a gate and an up projection.
        self.fused_layers = sum(region.box[0] == 0 for region in regions)
        shape = (expert_count, columns, rows) if is_transposed else (expert_count, rows, columns)
        self.tensors = {"weight": Stored(shape, torch.float32)}
        self.expert(0)  # building a layer checks its parts' shapes

    def expert(self, index: int) -> QuantizedLayer:
        parts = _ExpertParts(self, index)
        return self.scheme.kind(
            parts, self.name, self.scheme, self.expert_region, self.part_names, self.fused_layers
        )


class _ExpertParts(Source):
    """One expert's share of each of a stack's tensors, with any transposition undone."""

    def __init__(self, stack: QuantizedStack, expert: int) -> None:
        self.source = stack.source
        self.expert = expert
        self.is_transposed = stack.is_transposed
        self.tensors = {}
        for name in stack.part_names.values():
            if stored := self.source.tensors.get(name):
                shape = stored.shape[1:]
                self.tensors[name] = Stored(shape[::-1] if self.is_transposed else shape, stored.dtype)

    def read(self, name: str, index: Index = ()) -> Tensor:
        index = full_index(index, len(self.tensors[name].shape))
        if self.is_transposed:
            return self.source.read(name, (self.expert, *reversed(index))).t()
        return self.source.read(name, (self.expert, *index))
