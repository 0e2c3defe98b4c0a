"""Estimates the memory that a rank needs for its work, besides its weights, optimizer and cache."""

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
_LOSS_TOKENS = 2048  # the tokens whose logits exist at once
_LARGEST_GRAPH = 512  # rows
_GRAPH_STEP = 32  # rows between two captured sizes
_USUAL_EXPERTS = 8  # for a token, where the config has another name for that count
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


def working_memory(
    blueprint: Blueprint,
    options: RankOptions,
    layout: Layout,
    stage: int,
    *,
    ends: Footprint,
    layers: Sequence[Footprint],
    trained_values: int,
) -> WorkingMemory:
    """For a rank of `stage`, which holds `layers`, the model's `ends`, and gradients for `trained_values`."""
    gathered = _gathered_bytes(layout, ends, layers) if options.trainable and layout.dp > 1 else 0
    accumulation = trained_values * _FLOAT32
    if not options.on_gpu:
        return WorkingMemory(gathered, accumulation)

    family = blueprint.family
    itemsize = blueprint.dtype.itemsize
    parts = (ends, *layers)
    generates = blueprint.task.name == "generate"
    has_logits = generates and stage == layout.pp - 1
    logit_row_bytes = family.vocabulary * _FLOAT32 if has_logits else 0
    widest_row_bytes = (max(part.token_values for part in parts) + 4 * family.width) * itemsize

    activations = 2 * max(options.step_tokens, options.pass_tokens) * widest_row_bytes
    if options.trainable:
        # A stage holds a micro-batch for itself and for each stage after it.
        microbatches = layout.pp - stage
        saved_row_bytes = microbatches * sum(part.token_values for part in parts) * itemsize
        saved = _MICROBATCH_TOKENS * (saved_row_bytes + 2 * widest_row_bytes)
        # A product casts its weight, and makes its gradient in both types.
        largest_product = max(part.largest_weight for part in parts) * (2 * itemsize + _FLOAT32)
        loss = 2 * _LOSS_TOKENS * logit_row_bytes // layout.tp
        activations = max(activations, saved + largest_product + loss)

    decode_rows = min(options.sequence_slots // layout.pp + 1, _LARGEST_GRAPH) if generates else 0
    # The graph of every captured size keeps its own result, and all graphs share the rest of their memory.
    result_rows = decode_rows * (decode_rows // _GRAPH_STEP + 3) // 2
    result_row_bytes = logit_row_bytes or 2 * family.width * itemsize
    graphs = result_rows * result_row_bytes + 2 * decode_rows * (widest_row_bytes + logit_row_bytes)

    return WorkingMemory(
        gathered=gathered,
        accumulation=accumulation,
        activations=activations,
        graphs=graphs,
        sampler=_SAMPLER_COPIES * decode_rows * logit_row_bytes,
        nccl=_nccl_groups(layout, options.trainable) * _NCCL_BYTES,
        libraries=_LIBRARY_BYTES,
    )


def _experts_for_a_token(blueprint: Blueprint) -> int:
    count = blueprint.family.config.fields.get("num_experts_per_tok")
    return count if isinstance(count, int) else _USUAL_EXPERTS


def _gathered_bytes(layout: Layout, ends: Footprint, layers: Sequence[Footprint]) -> int:
    layer_bytes = [layer.gathered_bytes for layer in layers]
    in_flight = ends.gathered_bytes + 2 * max(layer_bytes)
    if layout.pp > 1:
        # torch's pipeline keeps every layer's weights and gradients whole until its last micro-batch.
        return in_flight + sum(layer_bytes)
    return in_flight


def _nccl_groups(layout: Layout, trainable: bool) -> int:
    """How many NCCL communicators a rank makes. Stages have one for each direction."""
    sizes = [layout.tp, layout.pp, layout.pp]
    if trainable:
        sizes += [layout.pp, layout.dp, layout.size]
    return sum(size > 1 for size in sizes)
