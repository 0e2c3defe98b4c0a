"""Estimates the peak of a rank's memory in a training step, beyond its weights, gradients and optimizer.

The peak comes when a stage holds the most micro-batches: in the loss, or in the backward pass of a layer.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from math import ceil, comb
from operator import mul
from typing import NamedTuple

from parallel.mesh import Layout
from zoo.definition.blueprint import Blueprint
from zoo.planning.footprint import FLOAT32, Block, Footprint, Holdings
from zoo.planning.step import Step


@dataclass(frozen=True)
class StepMemory:
    """What a rank has at the peak of a step, in bytes. NCCL and the libraries count only on a GPU."""

    activations: int = 0  # what the forward passes have kept for the backward passes
    scratch: int = 0  # what the layer or the loss that is running takes besides
    gathered: int = 0  # the whole weights and gradients that FSDP2 holds
    nccl: int = 0
    libraries: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


class _Sizes(NamedTuple):
    """How many tokens a device's kernels take at a time."""

    mlp_tile: int
    loss_chunk: int
    scan_chunk: int


_CPU_SIZES = _Sizes(1024, 512, 64)
_GPU_SIZES = _Sizes(8192, 2048, 32)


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


def routed_rows(block: Block, layout: Layout, tokens: int) -> int:
    """How many choices of experts a rank computes for a cp rank's `tokens`, if the routing is even."""
    routed = block.routed
    if not routed.count:
        return 0
    return ceil(tokens * routed.choices * routed.held / routed.count * max(layout.ep / layout.tp, 1))


def sent_rows(block: Block, layout: Layout, tokens: int) -> int:
    """How many rows a rank sends to whole experts. A token goes once to each rank that it needs."""
    count, _, choices, *_ = block.routed
    if not count or layout.ep == 1:
        return 0
    elsewhere = count - ceil(count / layout.ep)
    ranks_reached = layout.ep * (1 - comb(elsewhere, choices) / comb(count, choices))
    return ceil(tokens / layout.tp * min(ranks_reached, choices))


class StepSizes:
    """The memory of one step at one layout, for the ranks on GPUs or for those on CPUs."""

    def __init__(
        self, blueprint: Blueprint, step: Step, layout: Layout, *, on_gpu: bool, offload: Collection[str]
    ) -> None:
        self._step = step
        self._layout = layout
        self._on_gpu = on_gpu
        self._offloads = "activations" in offload
        self._sizes = _GPU_SIZES if on_gpu else _CPU_SIZES
        self._itemsize = blueprint.dtype.itemsize
        self._width = blueprint.family.width
        self._trains_all = blueprint.lora is None
        self._tokens = step.rank_tokens(layout)
        self._share = ceil(self._tokens / layout.tp)
        self._hidden_bytes = self._share * blueprint.family.hidden_width * self._itemsize

    def peak(self, holdings: Holdings) -> StepMemory:
        activations = self._in_flight(holdings, self._kept_by_layer, per_pass=2 * self._hidden_bytes)
        ends = holdings.ends
        ends_bytes = self._gathered_values(ends) * ends.gathered_itemsize
        head_values = ends.head_rows * self._width * self._trains_all
        moments = [StepMemory(activations, self._loss_scratch(ends), ends_bytes)]
        for layer, _ in holdings.layers():
            gathered = ends_bytes + self._gathered_in_backward(layer)
            if self._gathered_values(ends):
                gathered += head_values * ends.gathered_itemsize
            moments.append(StepMemory(activations, self._layer_scratch(layer), gathered))
        return max(moments, key=lambda moment: moment.total)

    def host_bytes(self, holdings: Holdings) -> int:
        if not self._offloads:
            return 0
        return self._in_flight(holdings, lambda _: self._hidden_bytes, per_pass=0)

    def _in_flight(self, holdings: Holdings, layer_bytes: Callable[[Footprint], int], per_pass: int) -> int:
        by_range = [
            per_pass + sum(layer_bytes(layer) * count for layer, count in layers)
            for layers in holdings.ranges
        ]
        moments = microbatches_in_flight(self._layout, holdings.stage)
        if self._step.batch_tokens:
            most = self._step.microbatches(self._layout)
            moments = [tuple(min(count, most) for count in counts) for counts in moments]
        return max(sum(map(mul, by_range, counts)) for counts in moments)

    def _kept_by_layer(self, layer: Footprint) -> int:
        if not self._step.checkpointing:
            return sum(map(self._kept_by_block, layer.blocks))
        return 0 if self._offloads else self._hidden_bytes

    def _kept_by_block(self, block: Block) -> int:
        values = self._share * block.stream_values + self._tokens * block.inner_values
        if not self._is_tiled:
            values += self._tokens * block.mlp_values
        routed = block.routed
        rows = routed_rows(block, self._layout, self._tokens)
        values += rows * (routed.inner_values + routed.width * (1 + (self._layout.ep > 1)))
        states = ceil(self._tokens / self._sizes.scan_chunk) * block.state_values
        return values * self._itemsize + states * FLOAT32

    @property
    def _is_tiled(self) -> bool:
        return self._step.checkpointing and self._tokens > self._sizes.mlp_tile

    def _layer_scratch(self, layer: Footprint) -> int:
        kept = sum(map(self._kept_by_block, layer.blocks)) if self._step.checkpointing else 0
        return kept + max(map(self._block_scratch, layer.blocks), default=0)

    def _block_scratch(self, block: Block) -> int:
        values = 3 * self._tokens * self._width
        values += min(self._tokens, self._sizes.mlp_tile) * block.mlp_values
        return values * self._itemsize + block.largest_weight * (self._itemsize + FLOAT32)

    def _loss_scratch(self, ends: Footprint) -> int:
        logits = min(self._tokens, self._sizes.loss_chunk) * ends.head_rows * (FLOAT32 + self._itemsize)
        return logits + ends.head_rows * self._width * self._trains_all * 2 * FLOAT32

    def _gathered_values(self, part: Footprint) -> int:
        dense = part.trained.dense * (self._layout.replica_count > 1)
        return dense + part.trained.experts * (self._layout.expert_copy_count > 1)

    def _gathered_in_backward(self, layer: Footprint) -> int:
        return self._gathered_values(layer) * (3 * layer.gathered_itemsize + FLOAT32)
