"""The memory that a rank needs for its work, besides its weights, its optimizer and its cache."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from math import prod

from torch import nn

from parallel.layers import Product, VocabularyTable
from parallel.mesh import Layout
from parallel.placement import placed_weights
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint

CACHE_SHARE = 0.9  # of what is left; the rest is for the allocator's fragments and the estimates' errors
_FLOAT32 = 4
_LIBRARY_BYTES = 10**9  # CUDA's context, the kernels that it loads, and cuBLAS's workspaces
_NCCL_BYTES = 4 * 10**8  # for each group
_MICROBATCH_TOKENS = 4096  # the default of `forward_backward`
_LOSS_TOKENS = 2048  # whose logits exist at once
_LARGEST_GRAPH = 512  # rows
_GRAPH_STEP = 32  # rows between two captured sizes
_USUAL_EXPERTS = 8  # for a token, where the config has another name for that
_SAMPLER_COPIES = 8  # of the logits, with every filter and penalty at once


@dataclass(frozen=True)
class WorkingMemory:
    """Estimates, in bytes. On a CPU only the first two are counted."""

    gathered: int = 0  # the whole weights and gradients that FSDP2 holds during a pass
    accumulation: int = 0  # a call's gradients, while they are kept apart from those of earlier calls
    activations: int = 0  # of a step of generation or a micro-batch of training, whichever needs more
    graphs: int = 0
    sampler: int = 0
    nccl: int = 0
    libraries: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class Footprint:
    """What some modules of a rank mean for its work."""

    weights: int
    largest: int  # of those, in one tensor
    row: int  # the values that its products take in and give out for one token
    gathered_size: int  # the bytes of a weight as FSDP2 gathers it

    @classmethod
    def of(cls, module: nn.Module, blueprint: Blueprint) -> "Footprint":
        placed = list(placed_weights(module))
        sizes = [prod(placement.shape) for _, _, placement in placed]
        chosen = _experts_for_a_token(blueprint)
        row = sum(
            sum(placement.shape[-2:]) * (min(chosen, placement.shape[0]) if len(placement.shape) == 3 else 1)
            for holder, name, placement in placed
            if isinstance(holder, Product) and name == "weight" and not isinstance(holder, VocabularyTable)
        )
        gathered_size = max(
            [blueprint.dtype.itemsize, *(holder.at.dtype.itemsize for holder, _, _ in placed)]
        )
        return cls(sum(sizes), max(sizes, default=0), row, gathered_size)


def _experts_for_a_token(blueprint: Blueprint) -> int:
    chosen = blueprint.family.config.fields.get("num_experts_per_tok")
    return chosen if isinstance(chosen, int) else _USUAL_EXPERTS


def working_memory(
    blueprint: Blueprint,
    options: RankOptions,
    layout: Layout,
    stage: int,
    ends: Footprint,
    layers: Sequence[Footprint],
    trained: int,
) -> WorkingMemory:
    """For a rank of `stage`, which holds `layers`, the `ends` besides, and gradients for `trained` values."""
    gathered = _gathered_bytes(layout, ends, layers) if options.trainable and layout.dp > 1 else 0
    if not options.on_gpu:
        return WorkingMemory(gathered, trained * _FLOAT32)
    family, size = blueprint.family, blueprint.dtype.itemsize
    generates = blueprint.task.name == "generate"
    logits = family.vocabulary * _FLOAT32 if generates and stage == layout.pp - 1 else 0
    widest = max(part.row for part in (ends, *layers)) + 4 * family.width
    activations = 2 * max(options.step_tokens, options.pass_tokens) * widest * size
    if options.trainable:
        # A stage holds a micro-batch for itself and for each stage after it.
        kept = (layout.pp - stage) * sum(part.row for part in (ends, *layers)) + 2 * widest
        # A product casts its weight, and makes its gradient in both types.
        largest = max(part.largest for part in (ends, *layers)) * (2 * size + _FLOAT32)
        training = _MICROBATCH_TOKENS * kept * size + largest + 2 * _LOSS_TOKENS * logits // layout.tp
        activations = max(activations, training)
    rows = min(options.sequence_slots // layout.pp + 1, _LARGEST_GRAPH) if generates else 0
    # Every captured size keeps its result, and they share the rest.
    captured = rows * (rows // _GRAPH_STEP + 3) // 2
    graphs = captured * (logits or 2 * family.width * size) + rows * (2 * widest * size + 2 * logits)
    groups = (layout.tp > 1) + 2 * (layout.pp > 1)
    if options.trainable:
        groups += (layout.pp > 1) + (layout.dp > 1) + (layout.size > 1)
    return WorkingMemory(
        gathered,
        trained * _FLOAT32,
        activations,
        graphs,
        _SAMPLER_COPIES * rows * logits,
        groups * _NCCL_BYTES,
        _LIBRARY_BYTES,
    )


def _gathered_bytes(layout: Layout, ends: Footprint, layers: Sequence[Footprint]) -> int:
    def whole(part: Footprint) -> int:
        return part.weights * (part.gathered_size + _FLOAT32)

    in_flight = whole(ends) + 2 * max(map(whole, layers))
    # torch's pipeline keeps every layer's weights and gradients whole until its last micro-batch.
    return in_flight + sum(map(whole, layers)) if layout.pp > 1 else in_flight
