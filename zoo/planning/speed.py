"""Estimates the time of a training step from its arithmetic, its traffic and its idle stages.

The estimate serves to rank layouts. It takes a micro-batch to be one sample, and the routing to be even.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from parallel.mesh import Layout
from zoo.definition.blueprint import Blueprint
from zoo.planning.block_memory import routed_rows, sent_rows
from zoo.planning.footprint import FLOAT32, Block, Footprint, Holdings
from zoo.planning.step import Step


class Speeds(NamedTuple):
    """What one rank is assumed to reach, in operations or bytes a second."""

    arithmetic: float
    memory: float
    within_host: float
    between_hosts: float
    to_host: float  # for what is offloaded


# An H100 with NVLink and a 400 Gb/s network card, and a few cores of a server with 10 Gb/s.
GPU_SPEEDS = Speeds(arithmetic=600e12, memory=2500e9, within_host=300e9, between_hosts=40e9, to_host=25e9)
CPU_SPEEDS = Speeds(arithmetic=0.3e12, memory=20e9, within_host=5e9, between_hosts=1e9, to_host=float("inf"))

_MESSAGE_SECONDS = 1e-5  # however small it is
_RANK_SECONDS = 2e-6  # what each of its ranks adds to a collective
_LEAST_BLOCK_SECONDS = 5e-4  # Python's time to start the kernels of one pass through a block
_EXPOSED_SHARE = 1 / 4  # of FSDP2's traffic, however much arithmetic there is to hide it
_ACTIVATION_TRIPS = 3  # how often a pass moves each activation to or from memory


class StepTime(NamedTuple):
    """Seconds, as the mean over the stages."""

    arithmetic: float
    traffic: float  # that arithmetic does not hide
    idle: float  # while the pipeline fills and drains, or waits for a slower stage

    @property
    def total(self) -> float:
        return sum(self)


class _Group(NamedTuple):
    """The ranks of a collective."""

    size: int
    hosts: int

    @property
    def _latency(self) -> float:
        return (_MESSAGE_SECONDS + _RANK_SECONDS * self.size) * (self.size > 1)

    def gather_seconds(self, whole_bytes: float, speeds: Speeds) -> float:
        """For an all-gather or a reduce-scatter, in which a host's ranks use their links side by side."""
        speed = speeds.within_host
        if self.hosts > 1:
            speed = min(speed, speeds.between_hosts * (self.size // self.hosts))
        return whole_bytes * (1 - 1 / self.size) / speed + self._latency

    def trade_seconds(self, sent_bytes: float, speeds: Speeds) -> float:
        """For an all-to-all, in which each rank sends an equal part to every rank."""
        near = sent_bytes * (1 / self.hosts - 1 / self.size) / speeds.within_host
        far = sent_bytes * (1 - 1 / self.hosts) / speeds.between_hosts
        return max(near, far) + self._latency


class _Groups(NamedTuple):
    tp: _Group
    cp: _Group
    pp: _Group
    copies: _Group
    ep: _Group
    expert_copies: _Group


def step_time(
    blueprint: Blueprint,
    step: Step,
    layout: Layout,
    stages: Sequence[tuple[Holdings, bool]],
    gpus_per_host: int,
    offload: Collection[str],
) -> StepTime:
    """`stages` has what each one's fullest rank holds, and whether that rank is on a GPU."""
    groups = _groups(layout.without_layers(), gpus_per_host)
    arithmetic = []
    traffic = []
    optimizer_seconds = 0.0
    clocks = [_Clock(blueprint, step, layout, groups, speeds, offload) for speeds in (CPU_SPEEDS, GPU_SPEEDS)]
    for holdings, on_gpu in stages:
        clock = clocks[on_gpu]
        arithmetic.append(clock.arithmetic(holdings))
        traffic.append(clock.traffic(holdings, hidden_by=arithmetic[-1]))
        optimizer_seconds = max(optimizer_seconds, clock.offloaded_optimizer(holdings))

    microbatches = step.microbatches(layout)
    busy = [sum(seconds) for seconds in zip(arithmetic, traffic, strict=True)]
    slowest = max(busy)
    filling = (sum(busy) - slowest) / (layout.range_count // layout.pp)
    if layout.pipeline == "zero-bubble" and not step.checkpointing:
        filling /= 3  # the weights' gradients take the place of most of the wait
    # Too few micro-batches leave stages idle under any schedule.
    seconds = max(microbatches * slowest + filling, sum(busy))
    return StepTime(
        arithmetic=microbatches * sum(arithmetic) / layout.pp,
        traffic=microbatches * sum(traffic) / layout.pp + optimizer_seconds,
        idle=seconds - microbatches * sum(busy) / layout.pp,
    )


@lru_cache(maxsize=1024)
def _groups(layout: Layout, gpus_per_host: int) -> _Groups:
    # If any group of consecutive ranks lies across two hosts, that of the second host's first rank does.
    rank = gpus_per_host if gpus_per_host < layout.size else 0
    members = [
        *(layout.group(axis, rank) for axis in ("tp", "cp", "pp")),
        layout.copy_ranks(rank),
        layout.ep_ranks(rank),
        layout.expert_copy_ranks(rank),
    ]
    return _Groups(*(_Group(len(ranks), len({at // gpus_per_host for at in ranks})) for ranks in members))


class _Clock:
    """A stage's seconds for the forward and the backward pass of one micro-batch."""

    def __init__(
        self,
        blueprint: Blueprint,
        step: Step,
        layout: Layout,
        groups: _Groups,
        speeds: Speeds,
        offload: Collection[str],
    ) -> None:
        self._step = step
        self._layout = layout
        self._groups = groups
        self._speeds = speeds
        self._offload = offload
        self._width = blueprint.family.width
        self._itemsize = blueprint.dtype.itemsize
        self._expert_itemsize = FLOAT32 if blueprint.lora else self._itemsize
        self._tokens = step.rank_tokens(layout)
        self._share_bytes = self._tokens / layout.tp * blueprint.family.hidden_width * self._itemsize
        self._forward_passes = 1 + step.checkpointing
        # The backward pass has a product for the input's gradient, and one for a trained weight's.
        self._backward_products = 1 if blueprint.lora else 2

    def arithmetic(self, holdings: Holdings) -> float:
        head_weights = holdings.ends.head_rows * self._width
        seconds = (1 + self._backward_products) * self._product(head_weights, self._tokens)
        return seconds + sum(self._layer_arithmetic(layer) * count for layer, count in holdings.layers())

    def traffic(self, holdings: Holdings, hidden_by: float) -> float:
        speeds = self._speeds
        seconds = 0.0
        fsdp_seconds = self._fsdp_traffic(holdings.ends)
        for layer, count in holdings.layers():
            seconds += count * sum(map(self._block_traffic, layer.blocks))
            fsdp_seconds += count * self._fsdp_traffic(layer)
            if "activations" in self._offload:
                seconds += count * 2 * self._share_bytes / speeds.to_host
        if self._layout.pp > 1:
            speed = speeds.between_hosts if self._groups.pp.hosts > 1 else speeds.within_host
            seconds += 2 * len(holdings.ranges) * (self._share_bytes / speed + _MESSAGE_SECONDS)
        return seconds + max(fsdp_seconds - hidden_by, _EXPOSED_SHARE * fsdp_seconds)

    def offloaded_optimizer(self, holdings: Holdings) -> float:
        """Once in a step, AdamW's two moments come from the host and go back."""
        if "optimizer" not in self._offload:
            return 0.0
        values = 0.0
        for part, count in [(holdings.ends, 1), *holdings.layers()]:
            values += count * part.trained.dense / self._groups.copies.size
            values += count * part.trained.experts / self._groups.expert_copies.size
        return values * 4 * FLOAT32 / self._speeds.to_host

    def _product(self, weights: float, rows: float) -> float:
        """With few rows, reading the weights takes longer than multiplying by them."""
        return weights * (2 * rows / self._speeds.arithmetic + self._itemsize / self._speeds.memory)

    def _layer_arithmetic(self, layer: Footprint) -> float:
        speeds = self._speeds
        products = self._product(layer.multiplied_weights, self._tokens)
        attention = 0.0
        values = 0.0
        for block in layer.blocks:
            routed = block.routed
            rows = routed_rows(block, self._layout, self._tokens)
            products += self._product(routed.held * routed.expert_weights, rows / max(routed.held, 1))
            attention += 4 * self._tokens * self._keys_seen(block) * block.attending.query_values
            values += self._tokens * (block.stream_values / self._layout.tp + block.inner_values)
            values += self._tokens * block.mlp_values + rows * (routed.inner_values + 2 * routed.width)

        passes = self._forward_passes + self._backward_products
        seconds = passes * products
        # Attention's backward pass has five products for the forward pass's two.
        seconds += (self._forward_passes + 5 / 2) * attention / speeds.arithmetic
        seconds += passes * _ACTIVATION_TRIPS * values * self._itemsize / speeds.memory
        seconds += 3 * sum(layer.trained) * FLOAT32 / speeds.memory  # to add to the gradients
        return max(seconds, passes * len(layer.blocks) * _LEAST_BLOCK_SECONDS)

    def _keys_seen(self, block: Block) -> float:
        """By the mean query of a causal sample."""
        length = self._step.microbatch_tokens
        reach = min(block.attending.reach or length, length)
        return reach * (1 - reach / (2 * length))

    def _block_traffic(self, block: Block) -> float:
        groups = self._groups
        speeds = self._speeds
        passes = self._forward_passes + 1
        seconds = 0.0
        if block.stream_values:
            # Each pass gathers and scatters. Without checkpointing, the input is gathered once more.
            collectives = 2 * passes + (not self._step.checkpointing)
            whole_bytes = self._tokens * self._width * self._itemsize
            seconds += collectives * groups.tp.gather_seconds(whole_bytes, speeds)
        if block.attending.sent_values:
            # Each pass gathers the keys, and the backward pass scatters their gradients.
            key_bytes = self._step.microbatch_tokens * block.attending.sent_values * self._itemsize
            seconds += (passes + 1) * groups.cp.gather_seconds(key_bytes, speeds)
        if block.state_values:
            # A recurrence trades its tokens for heads, and back. That is about a third of what it keeps.
            head_bytes = self._tokens * block.inner_values / 3 * self._itemsize
            seconds += passes * groups.cp.trade_seconds(head_bytes, speeds)
        if block.routed.total and self._layout.ep > 1:
            # The host waits for the counts of a trade, and the device then waits for Python.
            seconds += self._forward_passes * _LEAST_BLOCK_SECONDS
            rows = sent_rows(block, self._layout, self._tokens)
            seconds += (
                2 * passes * groups.ep.trade_seconds(rows * block.routed.width * self._itemsize, speeds)
            )
        return seconds

    def _fsdp_traffic(self, part: Footprint) -> float:
        """Both passes gather the weights, and the backward pass scatters their float32 gradients."""
        units = [
            (part.trained.dense, part.gathered_itemsize, self._groups.copies),
            (part.trained.experts, self._expert_itemsize, self._groups.expert_copies),
        ]
        seconds = 0.0
        for values, itemsize, group in units:
            if values:
                seconds += 2 * group.gather_seconds(values * itemsize, self._speeds)
                seconds += group.gather_seconds(values * FLOAT32, self._speeds)
        return seconds
