"""A model at a layout, before it has weights: enough to check it, plan it, and build any rank's part."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from operator import sub
from typing import Any

import torch
from torch import nn

from loaders.formats.peft.lora import Lora
from loaders.names import Inventory
from loaders.quantized.layer import Scheme
from parallel.communicator import Communicator
from parallel.layer_cut import Costs, cut_layers, least_counts
from parallel.layers import VocabularyTable
from parallel.mesh import Layout, Mesh
from parallel.placement import placed_weights
from zoo.blocks import ComposedExperts, Rotary, Router, Scope
from zoo.blocks.attention.cached import CachedAttention, cached_attentions
from zoo.blocks.lora import attach_factors
from zoo.core.config import recording_reads
from zoo.core.groups import PageGroups
from zoo.core.state import Alias, Paged, check_aliases, held_states, stateful_blocks
from zoo.definition.boundaries import Span, boundary_before, bundle_spans
from zoo.definition.exactness import require_exact_blocks
from zoo.definition.family import Family
from zoo.definition.network import LayerRange, Network, Task
from zoo.definition.shared_tokens import require_shareable_tokens
from zoo.kernels.attention import AttentionSpec
from zoo.kernels.interface import Kernels

# These are large, so a worker builds them again if it needs them.
_NOT_PICKLED = ("whole", "inventory", "held_inventory")
# Generation runs the head for every token of a decode step, but for only one token of a prompt.
_HEAD_SHARE_IN_GENERATION = 1 / 4


class Blueprint:
    """A family with a task, a dtype and a layout, and what follows from them.

    It cannot be changed once it is made. Each of `with_ranges`, `with_quantization`, `with_usual_activations`
    and `with_lora` returns another one, which shares this one's weightless network and so costs nothing.
    """

    _is_frozen = False

    def __init__(
        self,
        family: Family,
        task: Task,
        dtype: torch.dtype,
        layout: Layout,
        quantization: Any = None,
        *,
        exact: bool = False,
    ) -> None:
        """Refuses a config or a layout that cannot be built. `quantization` is the `quantization_config`."""
        self.family = family
        self.task = task
        self.dtype = dtype
        self.quantization = quantization
        self.exact = exact

        # The `with_` methods set and describe these.
        self.schemes: Mapping[str, Scheme] = {}
        self.rounds: str | None = None
        self.usual_activations: str | None = None
        self.lora: Lora | None = None

        whole = self.whole
        self._require_supported_blocks()
        require_shareable_tokens(whole, layout.cp)
        self.weight_count = _weight_count(whole)
        self.weights_for_a_token = self.weight_count - _idle_expert_weight_count(whole)

        blocks = stateful_blocks(whole)
        self.states = {name: block.state for name, block in blocks.items()}
        self.state_layers = {name: block.layer for name, block in blocks.items()}
        check_aliases(self.states)
        self.has_bundle = bool(bundle_spans(whole))
        self.specs = _attention_specs(whole)
        self.rotaries = _rotaries(whole)

        self._layer_weights = [_weight_count(layer) for layer in whole.layers]
        self._idle_layer_weights = [_idle_expert_weight_count(layer) for layer in whole.layers]
        self._embedding_weights = _multiplied_weight_count(whole.embedding)
        self._final_weights = _weight_count(whole.final)
        self._head_weights = _weight_count(whole.head)
        family.heads.shard(layout.tp, 0)  # refuses a tp that the heads do not allow
        self.layout = layout if layout.layers else self.with_layers(layout)
        if layout.tp > 1 or layout.ep > 1:
            self._sketch_all_layers(layout.tp, 0, layout.ep)  # each block refuses a tp that cannot split it
        self._is_frozen = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_frozen:
            raise AttributeError(f"a Blueprint cannot be changed, so its {name} cannot be set")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def with_ranges(self, ranges: Sequence[range]) -> "Blueprint":
        """The blueprint with its layers cut otherwise."""
        return self._copy_with(layout=self.layout.with_layers(ranges))

    def with_quantization(self, schemes: Mapping[str, Scheme], rounds: str | None = None) -> "Blueprint":
        """The blueprint for quantised weights that no config describes. `schemes` has each one's by its key.

        `rounds` is the value of `quantize=`, if the weights are stored plain and quantised while loading.
        """
        return self._copy_with(schemes=schemes, rounds=rounds)

    def with_usual_activations(self, activations: str | None) -> "Blueprint":
        """The blueprint with the `activations=` that a saved model or adapter ran with as its default."""
        return self._copy_with(usual_activations=activations)

    def with_lora(self, lora: Lora) -> "Blueprint":
        """The blueprint with the LoRA of `lora=`, which the ranks keep apart from the base weights."""
        blueprint = self._copy_with(lora=lora)
        vars(blueprint).pop("held_inventory", None)  # a cached one would lack the LoRA's factors
        return blueprint

    def _copy_with(self, **changes: Any) -> "Blueprint":
        blueprint = object.__new__(Blueprint)  # copy.copy would leave out what is not pickled
        vars(blueprint).update(vars(self), **changes)
        return blueprint

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization or self.schemes)

    @cached_property
    def whole(self) -> Network:
        """The unsplit model, with no memory behind its weights."""
        # A block may read its fields through a config that it makes for itself.
        with recording_reads(self.family.config.reads):
            return self._sketch_all_layers()

    @cached_property
    def inventory(self) -> Inventory:
        """The keys and shapes of the tensors that the base model needs."""
        return Inventory(self.whole, self.family.naming)

    @cached_property
    def held_inventory(self) -> Inventory:
        """The keys and shapes of all the tensors that the ranks hold: the base model's and the LoRA's."""
        if self.lora is None:
            return self.inventory
        # The names in a PEFT model's state dict have the adapter's name, "default", within them.
        renames = {r"(lora_[AB]|modules_to_save)\.default": r"\1", **self.family.naming.renames}
        naming = replace(self.family.naming, renames=renames)
        return Inventory(self.adapted(self._sketch_all_layers()), naming)

    @property
    def groups(self) -> PageGroups:
        """How the paged states of every range of layers share page tables."""
        return PageGroups.arrange([self._paged_states(layers) for layers in self.layout.layers])

    def costs(self, trains: bool = False) -> Costs:
        """How many weights each part's time follows.

        A decode step reads most experts. In training only a token's chosen ones count, and it has logits.
        """
        layer_costs = (
            list(map(sub, self._layer_weights, self._idle_layer_weights)) if trains else self._layer_weights
        )
        head_share = 1 if trains else _HEAD_SHARE_IN_GENERATION
        last_cost = self._final_weights + self._head_weights * head_share
        return Costs(layer_costs, self._embedding_weights, last_cost)

    def with_layers(self, layout: Layout) -> Layout:
        """`layout` with the layers cut for equal ranks that generate, and whose memory is no limit."""
        ranges = cut_layers([self.costs()] * layout.pp, least_counts(layout, self.family.depth))
        assert ranges is not None
        return layout.with_layers(ranges)

    def keys_layer(self, name: str) -> int | None:
        """The layer that makes the keys which the block `name` attends to."""
        state = self.states[name]
        if isinstance(state, Alias):
            name = next(owner for owner, pages in self.states.items() if pages == state.pages)
        return self.state_layers[name]

    def adapted(self, network: Network) -> Network:
        """Attach the LoRA's factors to `network`, if there is a LoRA, and return the network."""
        if self.lora:
            attach_factors(network, self.lora)
        return network

    def build(self, mesh: Mesh, kernels: Kernels, trainable: bool = False) -> Network:
        """One rank's part, with no memory behind its weights."""
        # An entry may only pass through this stage, so its width comes from all of this tp rank's layers.
        spans = self.spans(mesh.tp.size, mesh.tp.rank) if mesh.pp.size > 1 else {}
        return self.build_ranges(mesh, kernels, self._layer_ranges(mesh.pp.rank, spans), trainable)

    def build_ranges(
        self, mesh: Mesh, kernels: Kernels, ranges: Sequence[LayerRange], trainable: bool = False
    ) -> Network:
        """A tp rank's part of any `ranges`, whatever this blueprint's layout is."""
        return Network(self.family, self._scope(mesh, kernels, trainable), ranges, self.task)

    def spans(self, tp: int, rank: int) -> Mapping[str, Span]:
        """The entries of a tp rank's bundle, and the layers that each must reach."""
        return bundle_spans(self._sketch_all_layers(tp, rank, self.layout.ep)) if self.has_bundle else {}

    def sketch_rank(self, rank: int) -> Network:
        """What `rank` of this blueprint's layout holds, to be checked or measured but never run."""
        layout = self.layout
        place = layout.coordinates(rank)
        ep = Communicator(layout.ep_rank(rank), layout.ep)
        return self.sketch(layout.tp, place.tp, self._layer_ranges(place.pp, spans={}), ep=ep)

    def sketch(
        self,
        tp: int,
        rank: int,
        ranges: Sequence[LayerRange],
        only: Container[int] | None = None,
        ep: Communicator | None = None,
    ) -> Network:
        """A part of any layout, to be checked or measured but never run. `ep` is its place among experts."""
        mesh = replace(Mesh.unconnected(Layout(tp), rank), ep=ep or Communicator())
        scope = self._scope(mesh, Kernels())
        return Network(self.family, scope, ranges, self.task, only)

    def _sketch_all_layers(self, tp: int = 1, rank: int = 0, ep: int = 1) -> Network:
        all_layers = LayerRange.of(self.family, range(self.family.depth), first=True, last=True)
        return self.sketch(tp, rank, [all_layers], ep=Communicator(0, ep))

    def _layer_ranges(self, stage: int, spans: Mapping[str, Span]) -> list[LayerRange]:
        layout = self.layout
        ranges = []
        for number in layout.range_numbers(stage):
            layers = layout.layers[number]
            layer_range = LayerRange(
                layers,
                first=number == 0,
                last=number == layout.range_count - 1,
                inbound=boundary_before(layers.start, spans, self.family.hidden_width),
                outbound=boundary_before(layers.stop, spans, self.family.hidden_width),
                number=number,
            )
            ranges.append(layer_range)
        return ranges

    def _scope(self, mesh: Mesh, kernels: Kernels, trainable: bool = False) -> Scope:
        return Scope(
            mesh.tp,
            self.dtype,
            kernels.pack,
            trainable,
            exact=self.exact,
            kernels=kernels,
            attend=CachedAttention,
            ep=mesh.ep,
        )

    def _paged_states(self, layers: range) -> dict[str, Paged]:
        declared = [(name, state) for name, state in self.states.items() if self.state_layers[name] in layers]
        return {name: state for name, state in held_states(declared).items() if isinstance(state, Paged)}

    def _require_supported_blocks(self) -> None:
        _refuse_plain_parameters(self.whole)
        if self.exact:
            require_exact_blocks(self.whole, self.family, self.task)


def _refuse_plain_parameters(whole: Network) -> None:
    declared = {id(module.get_parameter(name)) for module, name, _ in placed_weights(whole)}
    for name, parameter in whole.named_parameters():
        if parameter.requires_grad and id(parameter) not in declared:
            raise ValueError(
                f"{name} is a plain nn.Parameter, which would never be loaded, trained or saved; "
                "use zoo.blocks.Weight or zoo.blocks.Linear, or a buffer for a constant"
            )


def _attention_specs(whole: Network) -> dict[int, AttentionSpec]:
    """For each layer that caches keys, its first attention's spec, since it has one pair of KV scales."""
    specs: dict[int, AttentionSpec] = {}
    for attention in cached_attentions(whole):
        if isinstance(attention.state, Paged):
            specs.setdefault(attention.layer or 0, attention.spec)
    return dict(sorted(specs.items()))


def _rotaries(whole: Network) -> set[Rotary]:
    """A rotary is no `nn.Module`, so it is looked for among the modules' attributes."""
    rotaries: set[Rotary] = set()
    for module in whole.modules():
        rotaries.update(value for value in vars(module).values() if isinstance(value, Rotary))
    return rotaries


def _multiplied_weight_count(embedding: nn.Module) -> int:
    """The weights of the embedding that are not merely looked up, such as those of a vision tower."""
    tables = [module for module in embedding.modules() if isinstance(module, VocabularyTable)]
    looked_up = sum(map(_weight_count, tables))
    return max(_weight_count(embedding) - looked_up, 0)


def _idle_expert_weight_count(whole: nn.Module) -> int:
    """How many weights lie in the experts that one token does not go through."""
    count = 0
    for module in whole.modules():
        if isinstance(module, ComposedExperts) and isinstance(module.router, Router):
            idle_experts = module.router.count - module.router.chosen
            count += _weight_count(module.weights) * idle_experts // module.router.count
    return count


def _weight_count(module: nn.Module) -> int:
    return sum(prod(placement.shape) for _, _, placement in placed_weights(module))
