"""A model at a layout, before it has weights: enough to check it, plan it, and build any rank's part."""

from collections.abc import Container, Mapping
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import nn

from loaders.formats.peft.lora import Lora
from loaders.names import Inventory
from loaders.quantized.layer import Scheme
from parallel.layers import VocabularyTable
from parallel.mesh import Layout, Mesh
from parallel.partition import split_layers
from parallel.placement import placed_weights
from zoo.blocks import ComposedExperts, Rotary, Router, Scope
from zoo.blocks.attention.cached import CachedAttention, cached_attentions
from zoo.blocks.experts.mixture import mixtures
from zoo.blocks.lora import attach_factors
from zoo.core.bundle import Boundary
from zoo.core.groups import PageGroups
from zoo.core.state import Alias, Paged, check_aliases, held_states, stateful_blocks
from zoo.definition.boundaries import bundle_spans
from zoo.definition.exactness import require_exact_blocks
from zoo.definition.family import Family
from zoo.definition.network import Network, Task
from zoo.kernels.interface import Kernels

_REBUILT = ("whole", "inventory", "held_inventory")


class Blueprint:
    lora: Lora | None = None  # that of `lora=`
    schemes: Mapping[str, Scheme] = {}  # by key, for quantised weights that no config describes
    rounds: str | None = None  # the value of `quantize=`, if those are quantised while loading
    usual_activations: str | None = None  # those that a saved model or adapter ran with

    def __init__(
        self,
        family: Family,
        task: Task,
        dtype: torch.dtype,
        layout: Layout,
        quantization: Any = None,
        *,
        expert_parallel: bool = False,
        exact: bool = False,
    ) -> None:
        """Refuses a config or a layout that cannot be built. `quantization` is the config's own section."""
        self.family, self.task, self.dtype, self.quantization = family, task, dtype, quantization
        self.expert_parallel, self.exact = expert_parallel, exact
        whole = self.whole
        self.weight_count = _size(whole)
        self.weights_for_a_token = self.weight_count - _idle_experts_size(whole)
        _refuse_undeclared(whole)
        if exact:
            require_exact_blocks(whole, family, task)
        if expert_parallel and not mixtures(whole):
            raise ValueError(
                f"expert_parallel=True needs experts, and this {family.architectures[0]} has none"
            )
        blocks = stateful_blocks(whole)
        self.states = {name: block.state for name, block in blocks.items()}
        self.state_layers = {name: block.layer for name, block in blocks.items()}
        check_aliases(self.states)
        self.has_bundle = bool(bundle_spans(whole))
        # For each layer that makes keys, the first of its attentions. A layer has one pair of KV scales.
        makers = [block for block in cached_attentions(whole) if isinstance(block.state, Paged)]
        self.specs = dict(sorted({block.layer or 0: block.spec for block in reversed(makers)}.items()))
        parts = (part for module in whole.modules() for part in vars(module).values())
        self.rotaries = {part for part in parts if isinstance(part, Rotary)}
        self._layer_costs = [_size(layer) for layer in whole.layers]
        self._end_costs = self._costs_at_the_ends()
        self.layout = self.with_layers(layout)
        if layout.tp > 1:
            self.sketch(layout.tp, 0, range(family.depth))

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization or self.schemes)

    def with_layers(self, layout: Layout) -> Layout:
        """`layout`, which need not be this blueprint's, with the model's layers cut into balanced stages."""
        self.family.heads.shard(layout.tp, 0)  # refuses a tp that the heads do not allow
        return layout.with_layers(split_layers(self._layer_costs, layout.pp, *self._end_costs))

    def __getstate__(self) -> dict:
        return {name: value for name, value in vars(self).items() if name not in _REBUILT}

    @cached_property
    def whole(self) -> Network:
        """The unsplit model, with no memory behind its weights."""
        return self.sketch(1, 0, range(self.family.depth))

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.whole, self.family.naming)

    @cached_property
    def held_inventory(self) -> Inventory:
        """With the factors of `lora`."""
        if self.lora is None:
            return self.inventory
        naming = self.family.naming
        naming = replace(naming, renames={r"(lora_[AB]|modules_to_save)\.default": r"\1", **naming.renames})
        return Inventory(self.adapted(self.sketch(1, 0, range(self.family.depth))), naming)

    def adapted(self, network: Network) -> Network:
        if self.lora:
            attach_factors(network, self.lora)
        return network

    @property
    def groups(self) -> PageGroups:
        stages = []
        for stage in range(self.layout.pp):
            layers = self.layout.stage_layers(stage)
            held = held_states(pair for pair in self.states.items() if self.state_layers[pair[0]] in layers)
            stages.append({name: state for name, state in held.items() if isinstance(state, Paged)})
        return PageGroups.arrange(stages)

    def keys_layer(self, name: str) -> int | None:
        """The layer that makes the keys which the block `name` attends to."""
        if isinstance(state := self.states[name], Alias):
            name = next(owner for owner, pages in self.states.items() if pages == state.pages)
        return self.state_layers[name]

    def build(self, mesh: Mesh, kernels: Kernels, trainable: bool = False) -> Network:
        """One rank's part, with no memory behind its weights."""
        (layers,) = self.layout.stage_ranges(mesh.pp.rank)  # a network is one unbroken run of layers
        network = Network(self.family, self._scope(mesh, kernels, trainable), layers, self.task)
        if self.has_bundle and mesh.pp.size > 1:
            # An entry may only pass through this stage, so its width comes from all of this tp rank's layers.
            spans = bundle_spans(self.sketch(mesh.tp.size, mesh.tp.rank, range(self.family.depth)))
            network.inbound, network.outbound = (
                Boundary(
                    self.family.hidden_width,
                    {name: entry for name, (entry, span) in spans.items() if cut in span},
                )
                for cut in (layers.start, layers.stop)
            )
        return network

    def sketch(self, tp: int, rank: int, layers: range, only: Container[int] | None = None) -> Network:
        """A part of any layout, to be checked or measured."""
        at = self._scope(Mesh.unconnected(Layout(tp), rank), Kernels())
        return Network(self.family, at, layers, self.task, only)

    def _scope(self, mesh: Mesh, kernels: Kernels, trainable: bool = False) -> Scope:
        return Scope(
            mesh.tp,
            self.dtype,
            kernels.pack,
            trainable,
            exact=self.exact,
            kernels=kernels,
            attend=CachedAttention,
            expert_parallel=self.expert_parallel,
        )

    def _costs_at_the_ends(self) -> tuple[int, int]:
        """What the first and last stages compute besides their layers, in weights multiplied by."""
        whole = self.whole
        lookups = sum(_size(part) for part in whole.embedding.modules() if isinstance(part, VocabularyTable))
        # The head runs for every token of a decode step, but for only one of a prompt.
        return max(_size(whole.embedding) - lookups, 0), _size(whole.final) + _size(whole.head) // 2


def _refuse_undeclared(whole: Network) -> None:
    declared = {id(module.get_parameter(name)) for module, name, _ in placed_weights(whole)}
    for name, parameter in whole.named_parameters():
        if parameter.requires_grad and id(parameter) not in declared:
            raise ValueError(
                f"{name} is a plain nn.Parameter, which would never be loaded, trained or saved; "
                "use zoo.blocks.Weight or zoo.blocks.Linear, or a buffer for a constant"
            )


def _idle_experts_size(whole: Network) -> int:
    """Of the experts that one token does not go through."""
    layers = (module for module in whole.modules() if isinstance(module, ComposedExperts))
    routed = ((own.router, own.weights) for own in layers if isinstance(own.router, Router))
    return sum(_size(weights) * (router.count - router.chosen) // router.count for router, weights in routed)


def _size(module: nn.Module) -> int:
    return sum(prod(placement.shape) for _, _, placement in placed_weights(module))
