"""Works out what each rank would hold under a cut of the layers, from the model's config alone."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from math import ceil
from typing import NamedTuple

from parallel.mesh import Layout
from zoo.core.batch import PAGE, page_count
from zoo.core.devices import is_gpu
from zoo.core.groups import PageGroups
from zoo.core.rank_options import RankOptions
from zoo.core.state import Paged, Slot, held_states
from zoo.definition.blueprint import Blueprint
from zoo.planning.memory import Footprint, Workload, working_memory
from zoo.planning.parts import MASTER_BYTES, Parts
from zoo.planning.plan import Plan, RankPlan

_STATE_BYTES = 12  # a gradient and AdamW's two moments, in float32


class _CacheBytes(NamedTuple):
    token: int
    sequence: int
    image_row: int
    longest_sequence: int


class Planner:
    """Plans one model for the ranks that `options` describe.

    A `draft` model runs whole on the rank that samples, and counts among that rank's weights.
    """

    def __init__(self, blueprint: Blueprint, options: RankOptions, draft: Blueprint | None = None) -> None:
        self.blueprint = blueprint
        self.draft = draft
        self._parts = cache(partial(Parts, blueprint, options))  # takes whether the rank is on a GPU
        self._take_options(options)

    def _take_options(self, options: RankOptions) -> None:
        self.options = options
        self._workload = Workload.of(options)
        self._step_tokens = options.step_tokens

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
    def least_total_bytes(self) -> float:
        """No layout holds the model's weights in less memory than this."""
        bytes_per_weight = 1 / 4 if self.blueprint.is_quantized else self.blueprint.dtype.itemsize
        return self.blueprint.weight_count * bytes_per_weight

    def parts(self, rank: int) -> Parts:
        return self._parts(is_gpu(self.options.devices[rank]))

    def plan(self, layout: Layout) -> Plan:
        """`layout` has its layers already."""
        options = self.options
        planned: dict[tuple, RankPlan] = {}  # replicas are mostly alike
        ranks = []
        for rank in range(layout.size):
            given = (options.devices[rank], self._memory(rank), options.cache_sizes[rank])
            key = (rank % layout.replica_size, given)
            if key not in planned:
                planned[key] = self.rank(layout, rank)
            ranks.append(planned[key])
        return Plan(layout, ranks)

    def rank(self, layout: Layout, rank: int) -> RankPlan:
        return self.rank_with(layout, rank, layout.layer_ranges(rank))

    def rank_with(self, layout: Layout, rank: int, ranges: Sequence[range]) -> RankPlan:
        """What `rank` would hold if it had `ranges`, whatever layers the layout has."""
        tp_rank, stage, *_ = layout.coordinates(rank)
        is_last_stage = stage == layout.pp - 1
        parts = self.parts(rank)
        ends = parts.ends(layout.tp, tp_rank, stage == 0, is_last_stage)
        part_of_kind = parts.layers(layout.tp, tp_rank)

        weight_bytes = ends.weight_bytes
        trained_values = ends.trained_values(layout.replica_count)
        footprints = []
        states: list[Paged | Slot] = []
        for layers in ranges:
            kinds = parts.kinds[layers.start : layers.stop]
            footprint_counts: Counter[Footprint] = Counter()
            for kind, count in Counter(kinds).items():
                part = part_of_kind[kind]
                weight_bytes += part.weight_bytes * count
                trained_values += part.trained_values(layout.replica_count) * count
                footprint_counts[part.footprint] += count
            footprints.append(footprint_counts)
            # Each range has a cache of its own, so each copies the keys that it reads from before its start.
            declared = [state for kind in kinds for state in part_of_kind[kind].states]
            states += held_states((str(index), state) for index, state in enumerate(declared)).values()

        if not self.options.trainable:
            trained_values = 0
        if self.draft and is_last_stage and tp_rank == 0:
            weight_bytes += self.draft.weight_count * self.draft.dtype.itemsize

        device = self.options.devices[rank]
        heads, kv_heads = self.blueprint.family.heads.shard(layout.tp, tp_rank)
        cache_bytes = self._cache_bytes(states)
        working = working_memory(
            self.blueprint,
            self._workload,
            layout,
            stage,
            on_gpu=is_gpu(device),
            ends=ends.footprint,
            ranges=footprints,
            trained_values=trained_values,
        )
        return RankPlan(
            ranges=tuple(ranges),
            heads=heads,
            kv_heads=kv_heads,
            weight_bytes=weight_bytes + trained_values * MASTER_BYTES,
            state_bytes=trained_values * _STATE_BYTES,
            token_bytes=cache_bytes.token,
            sequence_bytes=cache_bytes.sequence,
            image_row_bytes=cache_bytes.image_row,
            longest_sequence_bytes=cache_bytes.longest_sequence,
            working=working,
            device=device,
            memory=self._memory(rank),
            cache_bytes=self.options.cache_sizes[rank],
        )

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
