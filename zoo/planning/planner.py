"""Works out a model's plan at any layout, from its config alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import ceil, prod
from typing import NamedTuple

import torch
from torch import nn

from loaders.formats.peft.lora import Lora
from loaders.quantized import format_of
from loaders.quantized.layer import Scheme
from parallel.layers import Product
from parallel.mesh import Layout
from parallel.placement import Placement, Sharded, placed_weights
from zoo.blocks.lora import Factors, adapted_products
from zoo.checkpoint.quantization import multiplies_integers
from zoo.core.batch import PAGE
from zoo.core.rank_options import RankOptions
from zoo.core.state import Slot, State, held_states, stateful_blocks
from zoo.definition.blueprint import Blueprint
from zoo.definition.network import LayerRange
from zoo.kernels import choose_kernels
from zoo.kernels.interface import Kernels
from zoo.planning.memory import Footprint, working_memory
from zoo.planning.plan import Plan, RankPlan

_MASTER_BYTES = 4
_STATE_BYTES = 12  # a gradient and AdamW's two moments, in float32

Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Part:
    """What a rank holds of one layer, or of the model's ends: the embedding, the final norm and the head."""

    trained_shapes: tuple[Shape, ...]
    weight_bytes: int
    states: tuple[State, ...]
    footprint: Footprint

    def trained_values(self, dp: int) -> int:
        """FSDP2 divides each weight's rows among the replicas, rounding up."""
        return sum(ceil(shape[0] / dp) * prod(shape[1:]) for shape in self.trained_shapes)


class _CacheBytes(NamedTuple):
    token: int
    sequence: int
    image_row: int


class Planner:
    """Plans one model at any layout. Layouts are many, so it builds only one layer of each kind.

    A `draft` model runs whole on the rank that samples, and counts among that rank's weights.
    """

    def __init__(self, blueprint: Blueprint, options: RankOptions, draft: Blueprint | None = None) -> None:
        self.blueprint = blueprint
        self.options = options
        self.draft_bytes = draft.weight_count * draft.dtype.itemsize if draft else 0
        self._multiplies_integers = multiplies_integers(
            blueprint, options.activations, options.on_gpu, options.kernels
        )
        self._quantized_format = blueprint.quantization and format_of(blueprint.quantization)
        # A GPU keeps weights as they are stored, as the plain kernels do. The CPU's kernels repack them.
        self._kernels = Kernels() if options.on_gpu else choose_kernels(options.kernels, torch.device("cpu"))
        self._kind_of_layer = self._find_kinds()
        self._with_layers = cache(blueprint.with_layers)
        self._parts = cache(self._measure_parts)

    @property
    def least_total_bytes(self) -> float:
        """No layout holds the model's weights in less memory than this."""
        bytes_per_weight = 1 / 4 if self.blueprint.is_quantized else self.blueprint.dtype.itemsize
        return self.blueprint.weight_count * bytes_per_weight

    def plan(self, layout: Layout) -> Plan:
        replica = [self.rank(layout, rank) for rank in layout.replica_ranks(0)]
        return Plan(layout.tp, layout.pp, layout.dp, replica * layout.dp)

    def plans(self, rank_count: int, replicated: bool = True, most_tp: int = 2**16) -> Iterator[Plan]:
        """Every layout of `rank_count` ranks that the model allows, with one replica unless `replicated`."""
        family = self.blueprint.family
        for tp in range(1, min(rank_count, family.heads.query, most_tp) + 1):
            for pp in range(1, min(rank_count // tp, family.depth) + 1):
                dp, spare_ranks = divmod(rank_count, tp * pp)
                if spare_ranks or (dp > 1 and not replicated):
                    continue
                try:
                    yield self.plan(Layout(tp, pp, dp))
                except ValueError:  # another part, such as a vision tower, cannot be split that far
                    continue

    def rank(self, layout: Layout, rank: int) -> RankPlan:
        family = self.blueprint.family
        tp_rank, stage, _ = layout.coordinates(rank)
        ranges = self._with_layers(layout).layer_ranges(rank)
        layers = ranges[0]
        is_last_stage = stage == layout.pp - 1
        ends, kinds = self._parts(layout.tp, tp_rank, stage == 0, is_last_stage)
        layer_kinds = [self._kind_of_layer[layer] for layer in layers]
        layer_parts = [kinds[kind] for kind in layer_kinds]

        trained_values = 0
        if self.options.trainable:
            trained_values = ends.trained_values(layout.dp)
            for kind, count in Counter(layer_kinds).items():
                trained_values += kinds[kind].trained_values(layout.dp) * count
        weight_bytes = ends.weight_bytes + sum(part.weight_bytes for part in layer_parts)
        if is_last_stage and tp_rank == 0:
            weight_bytes += self.draft_bytes

        heads, kv_heads = family.heads.shard(layout.tp, tp_rank)
        cache_bytes = self._cache_bytes([state for part in layer_parts for state in part.states])
        working = working_memory(
            self.blueprint,
            replace(self.options, stages=layout.pp),
            layout,
            stage,
            ends=ends.footprint,
            layers=[part.footprint for part in layer_parts],
            trained_values=trained_values,
        )
        return RankPlan(
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            weight_bytes=weight_bytes + trained_values * _MASTER_BYTES,
            state_bytes=trained_values * _STATE_BYTES,
            token_bytes=cache_bytes.token,
            sequence_bytes=cache_bytes.sequence,
            image_row_bytes=cache_bytes.image_row,
            working=working,
        )

    def _find_kinds(self) -> list[int]:
        """For each layer, the number of the first layer that has the same modules and sizes."""
        first_of_kind: dict[tuple, int] = {}
        kinds = []
        for index, layer in enumerate(self.blueprint.whole.layers):
            description = (self._measure(layer), *map(type, layer.modules()))
            kinds.append(first_of_kind.setdefault(description, index))
        return kinds

    def _cache_bytes(self, declared: Sequence[State]) -> _CacheBytes:
        """What a stage with the `declared` states keeps for a token, a sequence and a row of image states."""
        token_page = sequence = image_page = 0
        for state in held_states((str(index), state) for index, state in enumerate(declared)).values():
            if isinstance(state, Slot):
                sequence += state.nbytes
                continue
            page = state.page_size * state.dtype(self.blueprint.dtype, self.options.fp8_cache).itemsize
            if state.of_images:
                image_page += page
            elif state.window and state.parts == 1:
                # A window of latents is short and wide, so its cost hardly depends on the length.
                sequence += page * (ceil(state.window / PAGE) + 1)
            else:
                token_page += page
        return _CacheBytes(ceil(token_page / PAGE), sequence, image_page // PAGE)

    def _measure_parts(
        self, tp: int, tp_rank: int, is_first_stage: bool, is_last_stage: bool
    ) -> tuple[_Part, dict[int, _Part]]:
        """What a rank holds of the model's ends, and of each kind of layer."""
        only_ends = LayerRange.of(self.blueprint.family, range(0), first=is_first_stage, last=is_last_stage)
        kinds = set(self._kind_of_layer)
        network = self.blueprint.sketch(tp, tp_rank, [only_ends], only=kinds)
        ends = nn.ModuleList([network.embedding, network.final, network.head])
        return self._measure(ends), {kind: self._measure(network.layers[kind]) for kind in kinds}

    def _measure(self, module: nn.Module) -> _Part:
        placed = list(placed_weights(module))
        placements = [placement for _, _, placement in placed]
        trained_shapes = [placement.shape for placement in placements]
        footprint = Footprint.of(module, self.blueprint)

        # Besides its stored weights, a module holds matrices that are derived from them.
        extra_shapes: list[Shape] = []
        for part in module.modules():
            if isinstance(part, Product):
                extra_shapes += part.derived
        if lora := self.blueprint.lora:
            factor_shapes = _factor_shapes(module, lora)
            extra_shapes += 2 * factor_shapes  # the factors are packed for training and for inference
            copied = [placement.shape for placement in placements if _is_copied(placement, lora)]
            trained_shapes = factor_shapes + copied
            trained_count = sum(map(prod, trained_shapes))
            footprint = replace(footprint, weight_count=trained_count, gathered_itemsize=_MASTER_BYTES)

        weight_bytes = sum(self._weight_bytes(*weight) for weight in placed)
        weight_bytes += sum(self._kernels.packed_bytes(shape, self.blueprint.dtype) for shape in extra_shapes)
        states = tuple(block.state for block in stateful_blocks(module).values())
        return _Part(tuple(trained_shapes), weight_bytes, states, footprint)

    def _weight_bytes(self, module: Sharded, name: str, placement: Placement) -> int:
        dtype = module.at.dtype
        if not isinstance(module, Product) or name != "weight":
            return prod(placement.shape) * dtype.itemsize
        if self.blueprint.is_quantized and not module.at.precise:
            from zoo.kernels.quantized import planned_bytes

            size = planned_bytes(self._scheme, placement, self._kernels, self._multiplies_integers)
            if size is not None:
                return size
        return self._kernels.packed_bytes(placement.shape, dtype)

    def _scheme(self, key: str) -> Scheme | None:
        """How the weight `key` is quantised, if it is."""
        if not self._quantized_format:
            return self.blueprint.schemes.get(key)
        layer = key.removesuffix(".weight")
        return self._quantized_format.scheme(layer) if self._quantized_format.covers(layer) else None


def _factor_shapes(module: nn.Module, lora: Lora) -> list[Shape]:
    shapes = []
    for product in adapted_products(module, lora):
        shapes += [placement.shape for placement in Factors(product, lora).placements.values()]
    return shapes


def _is_copied(placement: Placement, lora: Lora) -> bool:
    """Whether the adapter trains a whole copy of this weight, as PEFT's `modules_to_save` asks."""
    return bool(placement.pieces) and placement.pieces[0].forms[0].key in lora.copies
