"""A model at a layout, before it has weights: enough to check it, plan it, and build any rank's part."""

import copy
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import nn

from loaders.names import Inventory
from parallel.mesh import Layout, Mesh
from parallel.partition import split_layers
from parallel.placement import placed_weights
from zoo.blocks import Rotary, Scope
from zoo.engine.cache import CachedAttention, cached_layers
from zoo.engine.groups import CacheGroups
from zoo.family import Family
from zoo.kernels.reference import Kernels
from zoo.network import Network, Task


class Blueprint:
    def __init__(
        self, family: Family, task: Task, dtype: torch.dtype, layout: Layout, quantization: Any = None
    ) -> None:
        """Refuses a config or a layout that cannot be built. `quantization` is the config's own section."""
        self.family, self.task, self.dtype, self.quantization = family, task, dtype, quantization
        whole = self.whole
        self.weight_count = _size(whole)
        self.specs = {index: attention.spec for index, attention in cached_layers(whole).items()}
        parts = (part for module in whole.modules() for part in vars(module).values())
        self.rotaries = {part for part in parts if isinstance(part, Rotary)}
        self._layer_costs = [_size(layer) for layer in whole.layers]
        self._split(layout)

    def at(self, layout: Layout) -> "Blueprint":
        """The same model at another layout."""
        other = copy.copy(self)
        other.whole = self.whole
        other._split(layout)
        return other

    def _split(self, layout: Layout) -> None:
        self.layout = layout
        self.family.heads.share(layout.tp, 0)
        self.stages = split_layers(self._layer_costs, layout.pp, *self._end_costs())
        if layout.tp > 1:
            self._build(Mesh.unconnected(Layout(layout.tp)), range(self.family.depth), Kernels())

    def __getstate__(self) -> dict:
        return {name: value for name, value in vars(self).items() if name not in ("whole", "inventory")}

    @cached_property
    def whole(self) -> Network:
        """The unsplit model, with no memory behind its weights."""
        return self._build(Mesh.unconnected(Layout()), range(self.family.depth), Kernels())

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.whole, self.family.naming)

    @property
    def groups(self) -> CacheGroups:
        return CacheGroups.arrange({index: spec.window for index, spec in self.specs.items()}, self.stages)

    def build(self, mesh: Mesh, kernels: Kernels, trainable: bool = False) -> Network:
        """One rank's part, with no memory behind its weights."""
        return self._build(mesh, self.stages[mesh.pp.rank], kernels, trainable)

    def _build(self, mesh: Mesh, layers: range, kernels: Kernels, trainable: bool = False) -> Network:
        at = Scope(mesh.tp, self.dtype, kernels.pack, trainable, kernels=kernels, attend=CachedAttention)
        return Network(self.family, at, layers, self.task)

    def _end_costs(self) -> tuple[int, int]:
        """What the first and last stages compute besides their layers, in weights multiplied by."""
        family, whole = self.family, self.whole
        lookups = family.vocabulary * family.table_width
        # The head runs for every token of a decode step, but for only one of a prompt.
        return max(_size(whole.embedding) - lookups, 0), _size(whole.final) + _size(whole.head) // 2


def _size(module: nn.Module) -> int:
    return sum(prod(placement.shape) for _, _, placement in placed_weights(module))
