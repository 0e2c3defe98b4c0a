"""Works out what each rank would hold under a cut of the layers, from the model's config alone."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from math import ceil
from typing import NamedTuple

from parallel.mesh import Layout
from parallel.partition import split
from zoo.core.batch import PAGE, page_count
from zoo.core.devices import is_gpu
from zoo.core.groups import PageGroups
from zoo.core.rank_options import OFFLOAD_BUCKET_VALUES, RankOptions
from zoo.core.state import Paged, Slot, held_states
from zoo.definition.blueprint import Blueprint
from zoo.planning.footprint import FLOAT32, Holdings
from zoo.planning.memory import Workload, inference_memory
from zoo.planning.parts import Part, Parts
from zoo.planning.plan import Plan, RankPlan
from zoo.planning.speed import StepTime, step_time
from zoo.planning.step import Step
from zoo.planning.step_memory import RankStep, StepMemory

HOST_GPUS = 8  # unless the caller says otherwise
_MOMENT_BYTES = 2 * FLOAT32  # AdamW's


class _CacheBytes(NamedTuple):
    token: int
    sequence: int
    image_row: int
    longest_sequence: int


class Planner:
    """Plans one model for the ranks that `options` describe.

    A `draft` model runs whole on the rank that samples, and counts among that rank's weights.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        options: RankOptions,
        draft: Blueprint | None = None,
        gpus_per_host: int = HOST_GPUS,
    ) -> None:
        self.blueprint = blueprint
        self.draft = draft
        self.gpus_per_host = gpus_per_host
        self.trains = options.trainable or blueprint.lora is not None
        self._step = Step()
        self._parts = cache(partial(Parts, blueprint, options))  # takes whether the rank is on a GPU
        self._take_options(options)

    def _take_options(self, options: RankOptions) -> None:
        self.options = options
        self._workload = Workload.of(options, self.trains)
        self._step_tokens = options.step_tokens

    @property
    def step(self) -> Step:
        """Offloading activations turns checkpointing on."""
        if "activations" in self.options.offload:
            return replace(self._step, checkpointing=True)
        return self._step

    def for_step(self, step: Step, offload: tuple[str, ...] | None = None) -> "Planner":
        """A planner for another training step, which keeps what this one has measured."""
        planner = copy.copy(self)
        planner._step = step
        if offload is not None:
            planner.options = replace(self.options, offload=offload)
        return planner

    def at(self, layout: Layout, memory: int | None = None) -> "Planner":
        """A planner for another layout, which keeps what this one has measured.

        If the number of ranks differs, all are like the first one here. `memory` replaces each rank's.
        """
        options = self.options
        if len(options.devices) != layout.size:
            options = replace(
                options,
                devices=options.devices[:1] * layout.size,
                cache_sizes=options.cache_sizes[:1] * layout.size,
                memory_sizes=options.memory_sizes[:1] * layout.size,
            )
        if memory:
            options = replace(options, memory_sizes=(memory,) * layout.size)
        planner = copy.copy(self)
        planner._take_options(replace(options, stages=layout.pp))
        return planner

    @property
    def has_like_ranks(self) -> bool:
        options = self.options
        sorts = zip(map(is_gpu, options.devices), options.memory_sizes, options.cache_sizes, strict=True)
        return len(set(sorts)) == 1

    @property
    def least_total_bytes(self) -> float:
        """No layout holds the model's weights in less memory than this."""
        bytes_per_weight = 1 / 4 if self.blueprint.is_quantized else self.blueprint.dtype.itemsize
        return self.blueprint.weight_count * bytes_per_weight

    def parts(self, rank: int) -> Parts:
        return self._parts(is_gpu(self.options.devices[rank]))

    def plan(self, layout: Layout) -> Plan:
        """`layout` has its layers already."""
        planned: dict[tuple, RankPlan] = {}  # most ranks differ from an earlier one only in their experts
        ranks = []
        for rank in range(layout.size):
            key = (self.place(layout, rank), self.options.devices[rank], self._memory(rank))
            if key not in planned:
                planned[key] = self.rank(layout, rank)
            ranks.append(replace(planned[key], experts=self._experts(layout, rank)))
        if not self.trains:
            return Plan(layout, ranks, self.gpus_per_host)
        return Plan(layout, ranks, self.gpus_per_host, self.step, self.options.offload, self.time(layout))

    def place(self, layout: Layout, rank: int) -> tuple:
        """Ranks that have the same place need the same bytes."""
        tp_rank, stage, *_ = layout.coordinates(rank)
        parts = self.parts(rank)
        return tp_rank, stage, parts, parts.like_ep_rank(layout, rank), self.options.cache_sizes[rank]

    def time(self, layout: Layout) -> StepTime:
        """That of a training step. A stage's first rank has the most of each part, and so sets its pace."""
        stages = []
        for rank in layout.group("pp", 0):
            holdings = self._holdings(layout, rank, layout.layer_ranges(rank))
            stages.append((holdings, is_gpu(self.options.devices[rank])))
        return step_time(self.blueprint, self.step, layout, stages, self.gpus_per_host, self.options.offload)

    def rank(self, layout: Layout, rank: int) -> RankPlan:
        return self.rank_with(layout, rank, layout.layer_ranges(rank))

    def rank_with(self, layout: Layout, rank: int, ranges: Sequence[range]) -> RankPlan:
        """What `rank` would hold if it had `ranges`, whatever layers the layout has."""
        tp_rank, stage, *_ = layout.coordinates(rank)
        parts = self.parts(rank)
        part_of_kind = parts.layers(layout, rank)
        counted_parts = [(self._ends(layout, rank), 1)]
        states: list[Paged | Slot] = []
        for layers in ranges:
            kinds = parts.kinds[layers.start : layers.stop]
            counted_parts += [(part_of_kind[kind], count) for kind, count in Counter(kinds).items()]
            # Each range has a cache of its own, so each copies the keys that it reads from before its start.
            declared = [state for kind in kinds for state in part_of_kind[kind].states]
            states += held_states((str(index), state) for index, state in enumerate(declared)).values()

        device = self.options.devices[rank]
        holdings = self._holdings(layout, rank, ranges)
        heads, kv_heads = self.blueprint.family.heads.shard(layout.tp, tp_rank)
        cache_bytes = self._cache_bytes(states)
        plan = RankPlan(
            ranges=tuple(ranges),
            heads=heads,
            kv_heads=kv_heads,
            experts=self._experts(layout, rank),
            weight_bytes=sum(part.weight_bytes * count for part, count in counted_parts),
            token_bytes=cache_bytes.token,
            sequence_bytes=cache_bytes.sequence,
            image_row_bytes=cache_bytes.image_row,
            longest_sequence_bytes=cache_bytes.longest_sequence,
            working=inference_memory(self.blueprint, self._workload, layout, holdings, is_gpu(device)),
            device=device,
            memory=self._memory(rank),
            cache_bytes=self.options.cache_sizes[rank],
        )
        if self.trains:
            trained_values = sum(part.trained_values(layout) * count for part, count in counted_parts)
            plan = self._with_training(plan, layout, holdings, trained_values)
        if self.draft and stage == layout.pp - 1 and tp_rank == 0:
            draft_bytes = self.draft.weight_count * self.draft.dtype.itemsize
            plan = replace(plan, weight_bytes=plan.weight_bytes + draft_bytes)
        return plan

    def _with_training(
        self, plan: RankPlan, layout: Layout, holdings: Holdings, trained_values: int
    ) -> RankPlan:
        """`plan` is the rank's for inference."""
        on_gpu = is_gpu(plan.device)
        offload = self.options.offload if on_gpu else ()  # a CPU's memory is the host's
        rank_step = RankStep(self.blueprint, self.step, layout, holdings, on_gpu, "activations" in offload)
        moments = rank_step.moments()
        inference = plan.working

        master_bytes = trained_values * FLOAT32
        moment_bytes = trained_values * _MOMENT_BYTES
        tied_values = self._tied_values(layout, holdings)
        if holdings.stage == 0:
            # The first stage updates a tied embedding, and gets the last one's gradient for that.
            moments.append(StepMemory(scratch=tied_values * FLOAT32))
        else:
            moment_bytes -= tied_values * _MOMENT_BYTES
        host_moment_bytes = moment_bytes if "optimizer" in offload else 0
        moments.append(StepMemory(scratch=min(host_moment_bytes, OFFLOAD_BUCKET_VALUES * _MOMENT_BYTES)))
        peak = max(moments, key=lambda moment: moment.total)

        # A LoRA trains on the weights of inference, but a model that trains as a whole makes a copy of them.
        copy_bytes = 0 if self.blueprint.lora else plan.weight_bytes
        # A tower works on images, which a step need not have. The cache leaves room for as many as tokens.
        tower_bytes = (
            self.step.rank_tokens(layout) * holdings.ends.token_values * self.blueprint.dtype.itemsize
        )
        gathered_bytes = max(moment.gathered for moment in moments)
        training_bytes = peak.total - gathered_bytes + layout.pp * tower_bytes
        return replace(
            plan,
            weight_bytes=plan.weight_bytes - copy_bytes + master_bytes,
            state_bytes=master_bytes + moment_bytes - host_moment_bytes,
            copy_bytes=copy_bytes,
            host_bytes=host_moment_bytes + rank_step.host_bytes(),
            step=replace(peak, nccl=inference.nccl, libraries=inference.libraries),
            working=replace(
                inference,
                gathered=gathered_bytes,
                accumulation=master_bytes,
                activations=max(inference.activations, training_bytes),
            ),
        )

    def _tied_values(self, layout: Layout, holdings: Holdings) -> int:
        """What a rank keeps of an embedding that the first stage and the last both train."""
        is_tied = self.blueprint.family.tied and self.blueprint.task.name == "generate" and layout.pp > 1
        if not is_tied or self.blueprint.lora:
            return 0
        return holdings.ends.trained.dense // layout.replica_count

    def _ends(self, layout: Layout, rank: int) -> Part:
        tp_rank, stage, *_ = layout.coordinates(rank)
        return self.parts(rank).ends(layout.tp, tp_rank, stage == 0, stage == layout.pp - 1)

    def _holdings(self, layout: Layout, rank: int, ranges: Sequence[range]) -> Holdings:
        parts = self.parts(rank)
        part_of_kind = parts.layers(layout, rank)
        by_range = []
        for layers in ranges:
            counts = Counter(parts.kinds[layers.start : layers.stop])
            by_range.append([(part_of_kind[kind].footprint, count) for kind, count in counts.items()])
        return Holdings(layout.coordinates(rank).pp, self._ends(layout, rank).footprint, by_range)

    def _experts(self, layout: Layout, rank: int) -> range:
        return split(max(self.parts(rank).expert_counts, default=0), layout.ep, layout.ep_rank(rank))

    def _memory(self, rank: int) -> int | None:
        sizes = self.options.memory_sizes
        return sizes[rank] if sizes else None

    def _cache_bytes(self, held: Sequence[Paged | Slot]) -> _CacheBytes:
        token_page = sequence = image_page = longest_sequence = 0
        for state, count in Counter(held).items():
            if isinstance(state, Slot):
                sequence += state.nbytes * count
                longest_sequence += 2 * state.nbytes * count  # a captured step's padding has a slot too
                continue
            page = (
                count * state.page_size * state.dtype(self.blueprint.dtype, self.options.fp8_cache).itemsize
            )
            if state.of_images:
                image_page += page
                continue
            pages = PageGroups(windows=(state.window,)).pages_for(self.options.max_length, self._step_tokens)
            longest_sequence += page * pages
            if state.window and state.parts == 1:
                # A window of latents is short and wide, so its cost hardly depends on the length.
                sequence += page * (page_count(state.window) + 1)
            else:
                token_page += page
        return _CacheBytes(ceil(token_page / PAGE), sequence, image_page // PAGE, longest_sequence)
