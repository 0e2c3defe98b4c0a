"""What each rank of a layout would hold, worked out from the config alone."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Any, Literal

import torch
from torch import nn

from loaders.quantized import format_of
from loaders.quantized.layer import Scheme
from parallel.layers import Product
from parallel.mesh import Layout
from parallel.placement import Placement, Sharded, placed_weights
from zoo.blocks.lora import Factors, adapted_products
from zoo.checkpoint.checkpoint import Checkpoint, Name
from zoo.checkpoint.quantization import multiplies_integers
from zoo.core.batch import PAGE
from zoo.core.checks import one_of, whole_number
from zoo.core.defaults import with_usual_defaults
from zoo.core.rank_options import RankOptions, is_fp8
from zoo.core.state import Slot, State, held_states, stateful_blocks
from zoo.definition.blueprint import Blueprint
from zoo.kernels import choose_kernels
from zoo.kernels.interface import Kernels
from zoo.planning.memory import CACHE_SHARE, Footprint, WorkingMemory, working_memory

_MASTER_BYTES = 4
_STATE_BYTES = 12  # a gradient and AdamW's two moments, in float32


@dataclass(frozen=True)
class RankPlan:
    layers: range
    heads: range
    kv_heads: range
    weight_bytes: int  # the inference form, and the master weights too if trainable
    state_bytes: int  # gradients and AdamW's state, if trainable
    token_bytes: int  # what one token takes in the KV cache, while every layer still sees it
    sequence_bytes: int = 0  # the slots and windows of latents of one sequence, whatever its length
    image_row_bytes: int = 0  # what one row of an image's states takes in the cache, if layers attend to them
    working: WorkingMemory = WorkingMemory()

    @property
    def held_bytes(self) -> int:
        return self.weight_bytes + self.state_bytes

    @property
    def needed_bytes(self) -> int:
        """All but the cache."""
        return self.held_bytes + self.working.total


@dataclass(frozen=True)
class Plan:
    tp: int
    pp: int
    dp: int
    ranks: list[RankPlan]  # with tp counting fastest, then pp, then dp

    @property
    def peak_bytes(self) -> int:
        """What the fullest rank needs before its cache."""
        return max(rank.needed_bytes for rank in self.ranks)

    def cache_tokens(self, memory: int) -> int:
        """How many tokens one replica would cache if each rank had `memory`."""
        return min(
            int(max(memory - rank.needed_bytes, 0) * CACHE_SHARE) // max(rank.token_bytes, 1)
            for rank in self.ranks
        )

    def at_rest(self) -> "Plan":
        """This plan with no working memory."""
        return replace(self, ranks=[replace(rank, working=WorkingMemory()) for rank in self.ranks])


@with_usual_defaults
def plan(
    arch: Name,
    tp: int = 1,
    pp: int = 1,
    *,
    dp: int = 1,
    dtype: str | torch.dtype = "auto",
    task: str = "auto",
    trainable: bool = False,
    device: str = "auto",
    kernels: str = "auto",
    kv_cache_dtype: str | None = None,
    expert_parallel: bool = False,
    adapter: Name | Literal[False] | None = None,
    lora: Any = None,
    quantize: str | None = None,
    activations: str | None = None,
    gguf_file: str | None = None,
    weights: Name | None = None,
    config: Any = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Plan:
    """What `zoo.load` would put on each rank. It reads no weights, and `device` need not be present."""
    layout = Layout(whole_number("tp", tp), whole_number("pp", pp), whole_number("dp", dp, 1, 2**16))
    checkpoint = Checkpoint(
        arch,
        weights=weights,
        config=config,
        revision=revision,
        subfolder=subfolder,
        adapter=adapter,
        lora=lora,
        gguf_file=gguf_file,
        config_only=True,
    )
    one_of("kernels", kernels, ("auto", "torch"))
    on_gpu = one_of("device", device, ("auto", "cpu", "cuda")) == "cuda"
    on_gpu |= device == "auto" and torch.cuda.is_available()
    blueprint = checkpoint.blueprint(
        layout,
        task,
        dtype,
        quantize=quantize,
        trainable=bool(trainable),
        expert_parallel=bool(expert_parallel),
    )
    planner = Planner(
        blueprint,
        on_gpu,
        kernels,
        trainable,
        is_fp8(kv_cache_dtype),
        activations,
    )
    return planner.plan(layout)


@dataclass(frozen=True)
class _Part:
    """What a rank holds of one layer, or of all that is not a layer."""

    shapes: tuple[tuple[int, ...], ...]  # of the weights that would be trained
    weight_bytes: int
    states: tuple[State, ...]
    footprint: Footprint

    def trained_values(self, dp: int) -> int:
        """FSDP2 divides each weight's rows among the replicas, rounding up."""
        return sum(-(-shape[0] // dp) * prod(shape[1:]) for shape in self.shapes)


class Planner:
    """Plans one model at any layout. Layouts are many, so it builds only one layer of each kind."""

    def __init__(
        self,
        blueprint: Blueprint,
        on_gpu: bool,
        kernels: str,
        trainable: bool,
        fp8: bool,
        activations: str | None = None,
    ) -> None:
        self.blueprint, self.trainable = blueprint, trainable
        self._integers = multiplies_integers(blueprint, activations, on_gpu, kernels)
        self._format = blueprint.quantization and format_of(blueprint.quantization)
        # On a GPU, weights are kept as they are stored.
        self.kernels = Kernels() if on_gpu else choose_kernels(kernels, torch.device("cpu"))
        self.fp8, family = fp8, blueprint.family
        devices = ("cuda" if on_gpu else "cpu",)
        self.options = RankOptions(devices, family.max_length, family.width, 1, trainable=trainable)
        self.least_weight_bytes = 1 / 4 if blueprint.is_quantized else blueprint.dtype.itemsize
        firsts: dict[tuple, int] = {}
        self._like = [  # for each layer, the first of its kind
            firsts.setdefault((self._measure(layer), *map(type, layer.modules())), index)
            for index, layer in enumerate(blueprint.whole.layers)
        ]
        self._with_layers = cache(blueprint.with_layers)
        self._parts = cache(self._measure_parts)

    @classmethod
    def of_load(cls, blueprint: Blueprint, options: RankOptions) -> "Planner":
        planner = cls(
            blueprint,
            options.on_gpu,
            options.kernels,
            options.trainable,
            options.fp8_cache,
            options.activations,
        )
        planner.options = options
        return planner

    def plan(self, layout: Layout) -> Plan:
        replica = [self.rank(layout, rank) for rank in layout.replica_ranks(0)]
        return Plan(layout.tp, layout.pp, layout.dp, replica * layout.dp)

    def plans(self, ranks: int, replicated: bool = True, most_tp: int = 2**16) -> Iterator[Plan]:
        """Every layout of exactly `ranks` that the model allows, with one replica unless `replicated`."""
        family = self.blueprint.family
        for tp in range(1, min(ranks, family.heads.query, most_tp) + 1):
            for pp in range(1, min(ranks // tp, family.depth) + 1):
                if ranks % (tp * pp) == 0 and (replicated or tp * pp == ranks):
                    try:
                        yield self.plan(Layout(tp, pp, ranks // (tp * pp)))
                    except ValueError:  # another part, such as a vision tower, cannot be split that far
                        continue

    def rank(self, layout: Layout, rank: int) -> RankPlan:
        family = self.blueprint.family
        tp_rank, stage, _ = layout.coordinates(rank)
        (layers,) = self._with_layers(layout).layer_ranges(rank)
        ends, kinds = self._parts(layout.tp, tp_rank, layers.start == 0, layers.stop == family.depth)
        counts = Counter(self._like[index] for index in layers)
        parts = [(ends, 1), *((kinds[first], count) for first, count in counts.items())]
        trained = (
            sum(part.trained_values(layout.dp) * count for part, count in parts) if self.trainable else 0
        )
        footprints = [kinds[self._like[index]].footprint for index in layers]
        options = replace(self.options, stages=layout.pp)
        return RankPlan(
            layers,
            *family.heads.shard(layout.tp, tp_rank),
            sum(part.weight_bytes * count for part, count in parts) + trained * _MASTER_BYTES,
            trained * _STATE_BYTES,
            *self._state_bytes([state for index in layers for state in kinds[self._like[index]].states]),
            working_memory(self.blueprint, options, layout, stage, ends.footprint, footprints, trained),
        )

    def _state_bytes(self, declared: list[State]) -> tuple[int, int, int]:
        """A stage's bytes for each token, each sequence and each row of image states."""
        held = held_states((str(number), state) for number, state in enumerate(declared)).values()
        tokens = sequence = images = 0
        for state in held:
            if isinstance(state, Slot):
                sequence += state.nbytes
                continue
            page = state.page_size * state.dtype(self.blueprint.dtype, self.fp8).itemsize
            if state.of_images:
                images += page
            elif state.window and state.parts == 1:  # short and wide, so far from a cost for each token
                sequence += page * (-(-state.window // PAGE) + 1)
            else:
                tokens += page
        return -(-tokens // PAGE), sequence, images // PAGE

    def _measure_parts(self, tp: int, rank: int, first: bool, last: bool) -> tuple[_Part, dict[int, _Part]]:
        """What a stage holds besides its layers, and of each kind of layer."""
        span, kinds = range(not first, self.blueprint.family.depth - (not last)), set(self._like)
        network = self.blueprint.sketch(tp, rank, span, only=kinds)
        ends = nn.ModuleList([network.embedding, network.final, network.head])
        return self._measure(ends), {index: self._measure(network.layers[index]) for index in kinds}

    def _measure(self, module: nn.Module) -> _Part:
        placed, lora = list(placed_weights(module)), self.blueprint.lora
        shapes = [placement.shape for _, _, placement in placed]
        footprint = Footprint.of(module, self.blueprint)
        factors = []
        if lora:
            adapters = (Factors(product, lora) for product in adapted_products(module, lora))
            factors = [placement.shape for own in adapters for placement in own.placements.values()]
            shapes = factors + [
                own.shape for _, _, own in placed if own.pieces and own.pieces[0].forms[0].key in lora.copies
            ]
            footprint = replace(footprint, weights=sum(map(prod, shapes)), gathered_size=_MASTER_BYTES)
        derived = [shape for part in module.modules() if isinstance(part, Product) for shape in part.derived]
        return _Part(
            tuple(shapes),
            sum(self._bytes(*weight) for weight in placed)
            + sum(
                self.kernels.packed_bytes(shape, self.blueprint.dtype)
                for shape in (*derived, *factors, *factors)
            ),
            tuple(block.state for block in stateful_blocks(module).values()),
            footprint,
        )

    def _bytes(self, module: Sharded, name: str, placement: Placement) -> int:
        dtype = module.at.dtype
        if not isinstance(module, Product) or name != "weight":
            return prod(placement.shape) * dtype.itemsize
        if self.blueprint.is_quantized and not module.at.precise:
            from zoo.kernels.quantized import planned_bytes

            if (size := planned_bytes(self._scheme, placement, self.kernels, self._integers)) is not None:
                return size
        return self.kernels.packed_bytes(placement.shape, dtype)

    def _scheme(self, key: str) -> Scheme | None:
        if not self._format:
            return self.blueprint.schemes.get(key)
        layer = key.removesuffix(".weight")
        return self._format.scheme(layer) if self._format.covers(layer) else None
