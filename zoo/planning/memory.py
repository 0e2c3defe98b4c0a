"""Estimates the memory that a rank needs for its work, besides its weights, optimizer and cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from operator import mul
from typing import NamedTuple

from torch import nn

from parallel.layers import Product, VocabularyTable
from parallel.mesh import Layout
from parallel.placement import placed_weights
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint

CACHE_SHARE = 0.9  # of what is left; the rest is for the allocator's fragments and the estimates' errors
# Where the working memory does not fit in a rank's `memory`, the cache takes this share of what is left.
TIGHT_CACHE_SHARE = 1 / 2
_FLOAT32 = 4
_LIBRARY_BYTES = 10**9  # CUDA's context, the kernels that it loads, and cuBLAS's workspaces
_NCCL_BYTES = 4 * 10**8  # for each group
_MICROBATCH_TOKENS = 4096  # the default of `forward_backward`
_LOSS_TOKENS = 2048  # the tokens whose logits exist at once
_LARGEST_GRAPH = 512  # rows
_GRAPH_STEP = 32  # rows between two captured sizes
_USUAL_EXPERTS = 8  # for a token, where the config has another name for that count
_SAMPLER_COPIES = 8  # of the logits, with every filter and penalty at once


@dataclass(frozen=True)
class WorkingMemory:
    """Estimates, in bytes. The graphs, NCCL and the libraries count only on a GPU."""

    gathered: int = 0  # the whole weights and gradients that FSDP2 holds during a pass
    accumulation: int = 0  # a call's gradients, while they are kept apart from those of earlier calls
    activations: int = 0  # of a step of generation or a micro-batch of training, whichever needs more
    graphs: int = 0
    sampler: int = 0
    nccl: int = 0
    libraries: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Footprint:
    """The sizes of a layer, or of the model's ends, on which a rank's working memory depends."""

    weight_count: int
    largest_weight: int  # the values in its largest tensor
    token_values: int  # the values that its products take in and give out for one token
    gathered_itemsize: int  # the bytes of one value of a weight, as FSDP2 gathers it

    @classmethod
    def of(cls, module: nn.Module, blueprint: Blueprint) -> "Footprint":
        sizes = []
        token_values = 0
        itemsize = blueprint.dtype.itemsize
        for holder, name, placement in placed_weights(module):
            shape = placement.shape
            sizes.append(prod(shape))
            itemsize = max(itemsize, holder.at.dtype.itemsize)
            if isinstance(holder, Product) and name == "weight" and not isinstance(holder, VocabularyTable):
                is_stack_of_experts = len(shape) == 3
                products = min(_experts_for_a_token(blueprint), shape[0]) if is_stack_of_experts else 1
                token_values += products * sum(shape[-2:])
        return cls(sum(sizes), max(sizes, default=0), token_values, itemsize)

    @property
    def gathered_bytes(self) -> int:
        """The whole weights and their float32 gradients."""
        return self.weight_count * (self.gathered_itemsize + _FLOAT32)


class Workload(NamedTuple):
    """The sizes of the calls that the working memory is estimated for."""

    trainable: bool
    pass_tokens: int  # the most in a forward pass of generation or scoring
    sequence_slots: int

    @classmethod
    def of(cls, options: RankOptions) -> "Workload":
        return cls(options.trainable, max(options.step_tokens, options.pass_tokens), options.sequence_slots)


def microbatches_in_flight(layout: Layout, stage: int) -> list[tuple[int, ...]]:
    """How many micro-batches each of a stage's ranges holds in training, at the times when it holds most.

    With two ranges, those are when the first is at its fullest, and when the second is. Under zero-bubble a
    micro-batch counts until its weights' gradients are done, since their products keep as much as it did.
    """
    pp = layout.pp
    if layout.range_count == pp:
        return [(pp - stage,)]  # one for itself, and one for each stage after it
    total = 3 * pp - 1 if layout.pipeline == "zero-bubble" else 3 * pp - 2 * stage - 1
    # The ranges take turns in rounds of pp micro-batches, and the first may be one round ahead.
    most_in_first = min(total, 2 * pp)
    most_in_second = min(total - pp, pp)
    return [(most_in_first, total - most_in_first), (total - most_in_second, most_in_second)]


def working_memory(
    blueprint: Blueprint,
    workload: Workload,
    layout: Layout,
    stage: int,
    *,
    on_gpu: bool,
    ends: Footprint,
    ranges: Sequence[Mapping[Footprint, int]],
    trained_values: int,
) -> WorkingMemory:
    """For a rank of `stage`, which holds the model's `ends` and gradients for `trained_values`.

    `ranges` has, for each of its ranges, how many of the layers have each footprint.
    """
    gathered = _gathered_bytes(layout, ends, ranges) if workload.trainable and layout.dp > 1 else 0
    accumulation = trained_values * _FLOAT32

    family = blueprint.family
    itemsize = blueprint.dtype.itemsize
    parts = [ends, *(layer for layers in ranges for layer in layers)]
    generates = blueprint.task.name == "generate"
    has_logits = generates and stage == layout.pp - 1
    logit_row_bytes = family.vocabulary * _FLOAT32 if has_logits else 0
    widest_row_bytes = (max(part.token_values for part in parts) + 4 * family.width) * itemsize

    activations = 2 * workload.pass_tokens * widest_row_bytes
    if workload.trainable:
        saved_row_bytes = _saved_values(layout, stage, ends, ranges) * itemsize
        saved = _MICROBATCH_TOKENS * (saved_row_bytes + 2 * widest_row_bytes)
        # A product casts its weight, and makes its gradient in both types.
        largest_product = max(part.largest_weight for part in parts) * (2 * itemsize + _FLOAT32)
        loss = 2 * _LOSS_TOKENS * logit_row_bytes // layout.tp
        activations = max(activations, saved + largest_product + loss)

    decode_rows = min(workload.sequence_slots // layout.pp + 1, _LARGEST_GRAPH) if generates else 0
    sampler = _SAMPLER_COPIES * decode_rows * logit_row_bytes
    if not on_gpu:
        return WorkingMemory(gathered, accumulation, activations, sampler=sampler)

    # The graph of every captured size keeps its own result, and all graphs share the rest of their memory.
    result_rows = decode_rows * (decode_rows // _GRAPH_STEP + 3) // 2
    result_row_bytes = logit_row_bytes or 2 * family.width * itemsize
    graphs = result_rows * result_row_bytes + 2 * decode_rows * (widest_row_bytes + logit_row_bytes)

    return WorkingMemory(
        gathered=gathered,
        accumulation=accumulation,
        activations=activations,
        graphs=graphs,
        sampler=sampler,
        nccl=_nccl_groups(layout, workload.trainable) * _NCCL_BYTES,
        libraries=_LIBRARY_BYTES,
    )


def _experts_for_a_token(blueprint: Blueprint) -> int:
    count = blueprint.family.config.fields.get("num_experts_per_tok")
    return count if isinstance(count, int) else _USUAL_EXPERTS


def _saved_values(
    layout: Layout, stage: int, ends: Footprint, ranges: Sequence[Mapping[Footprint, int]]
) -> int:
    """The most values that a stage keeps for backward passes, for each token of a micro-batch."""
    by_range = [sum(layer.token_values * count for layer, count in layers.items()) for layers in ranges]
    by_range[0 if stage == 0 else -1] += ends.token_values
    return max(sum(map(mul, by_range, held)) for held in microbatches_in_flight(layout, stage))


def _gathered_bytes(layout: Layout, ends: Footprint, ranges: Sequence[Mapping[Footprint, int]]) -> int:
    counted = [(layer.gathered_bytes, count) for layers in ranges for layer, count in layers.items()]
    in_flight = ends.gathered_bytes + 2 * max((size for size, _ in counted), default=0)
    if layout.pp > 1:
        # A pipeline keeps every layer's weights and gradients whole until its last micro-batch.
        return in_flight + sum(size * count for size, count in counted)
    return in_flight


def _nccl_groups(layout: Layout, trainable: bool) -> int:
    """How many NCCL communicators a rank makes. Stages have one for each direction."""
    sizes = [layout.tp, layout.pp, layout.pp]
    if trainable:
        sizes += [layout.dp, layout.size]
    return sum(size > 1 for size in sizes)
