"""The automatic cut: the fastest one that leaves the ranks room to work in."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from parallel.layer_cut import Costs, Room, cut_layers, least_counts
from parallel.mesh import Layout
from zoo.core.devices import is_gpu
from zoo.planning.memories import Memory
from zoo.planning.memory import CACHE_SHARE, TIGHT_CACHE_SHARE
from zoo.planning.plan import RankPlan
from zoo.planning.planner import Planner
from zoo.planning.step import Step

# Without timings, a CPU beside a GPU counts as so slow that it gets no layer which a GPU can hold.
_CPU_SLOWDOWN = 1000


class _Allowance(NamedTuple):
    """What a cut leaves free on a rank, beyond the least that the rank needs."""

    working: float  # as a share of the working memory
    # As a share of the cache of one sequence of `max_length`. At 0, a trainable model may only train.
    cache: float


# From the most wanted down. Calls can be made smaller, so neither is worth refusing a load for.
_ALLOWANCES = [_Allowance(working, cache) for working in (1, 1 / 2, 0) for cache in (1, 1 / 4, 1 / 16, 0)]
_NO_ALLOWANCE = _ALLOWANCES[-1]


def automatic_cut(
    planner: Planner, layout: Layout, memories: Sequence[Memory], timings: Sequence[Costs] | None = None
) -> Layout:
    """`layout` with the best cut that fits the `memories`, or if none does, with the best of all.

    `timings` are the stages' measured costs. Without them, time is taken to follow the number of weights.
    """
    # A load is not told how it will be trained, and a plan has the cut that the load makes.
    planner = planner.for_step(Step())
    depth = planner.blueprint.family.depth
    is_slow = _slow_stages(planner.options.devices, layout)
    usual_costs = planner.blueprint.costs(planner.trains)
    costs = timings or [usual_costs.times(_CPU_SLOWDOWN) if slow else usual_costs for slow in is_slow]
    # Among equal ranks, an end stage gives up its last layer only for lack of memory.
    usual = least_counts(layout, depth, (True, True) if timings else (is_slow[0], is_slow[-1]))
    fewest = least_counts(layout, depth, (True, True))

    fastest = cut_layers(costs, usual)
    assert fastest is not None
    # If all stages draw on the same memories, a layer takes as much of them on one stage as on another.
    if all(_spans_all_stages(memory, layout) for memory in memories):
        return layout.with_layers(fastest)

    needs = _Needs(planner, layout, memories, fewest)

    def fits(rooms: Sequence[Room]) -> bool:
        return not any(room.excess(fastest, layout.pp) for room in rooms)

    least_rooms = needs.rooms([_NO_ALLOWANCE])
    if not fits(least_rooms) and not cut_layers(costs, fewest, least_rooms):
        return layout.with_layers(fastest)
    for start in range(len(_ALLOWANCES)):
        rooms = needs.rooms(_ALLOWANCES[start:])
        if fits(rooms):
            break
        if ranges := cut_layers(costs, fewest, rooms):
            return layout.with_layers(cut_layers(costs, usual, rooms) or ranges)
    return layout.with_layers(fastest)


def _slow_stages(devices: Sequence[str], layout: Layout) -> list[bool]:
    """Whether each stage has a rank on a CPU, in a replica that also has GPUs."""
    is_slow = [False] * layout.pp
    if len(set(map(is_gpu, set(devices)))) == 1:
        return is_slow
    for first_rank in layout.copy_ranks(0):
        on_gpu = [is_gpu(devices[rank]) for rank in layout.group("pp", first_rank)]
        if any(on_gpu):
            for stage in range(layout.pp):
                is_slow[stage] |= not on_gpu[stage]
    return is_slow


def _spans_all_stages(memory: Memory, layout: Layout) -> bool:
    return len({layout.coordinates(rank).pp for rank in memory.ranks}) == layout.pp


class _Needs:
    """What the stages would take of each memory. A search asks often, so answers are kept."""

    def __init__(
        self, planner: Planner, layout: Layout, memories: Sequence[Memory], fewest: Sequence[int]
    ) -> None:
        self._planner = planner
        self._layout = layout
        self._fewest = fewest
        self._plans: dict[tuple, RankPlan] = {}

        # Most replicas and tp ranks are alike, so the first rank of each sort stands for the others.
        first_in_place: dict[tuple, int] = {}
        first_of_sort: dict[tuple, int] = {}

        def stand_in(rank: int) -> int:
            place = planner.place(layout, rank)
            if place not in first_in_place:
                first_in_place[place] = first_of_sort.setdefault(self._sort(rank), rank)
            return first_in_place[place]

        self._memories = dict.fromkeys(
            (memory.size, tuple(map(stand_in, memory.ranks))) for memory in memories
        )

    def _sort(self, rank: int) -> tuple:
        """Ranks of one sort need the same with any layers."""
        layout = self._layout
        stage = layout.coordinates(rank).pp
        parts = self._planner.parts(rank)
        without_layers = self._planner.rank_with(layout, rank, [range(0)] * len(layout.range_numbers(stage)))
        fixed_needs = (without_layers.least_bytes, without_layers.working, without_layers.cache_bytes)
        return stage, parts, fixed_needs, *parts.layers(layout, rank).values()

    def rooms(self, allowances: Sequence[_Allowance]) -> list[Room]:
        """Each memory with the first of the `allowances` that it could give under some cut.

        So a rank that is too small for its working memory whatever it holds does not cost the others theirs.
        """
        rooms = []
        for size, ranks in self._memories:
            ranks_by_stage = defaultdict(list)
            for rank in ranks:
                ranks_by_stage[self._layout.coordinates(rank).pp].append(rank)
            for allowance in allowances:
                need = partial(self._stage_need, allowance, ranks_by_stage)
                if sum(need(stage, self._smallest_ranges(stage)) for stage in ranks_by_stage) <= size:
                    break
            rooms.append(Room(size, list(ranks_by_stage), need))
        return rooms

    def _smallest_ranges(self, stage: int) -> tuple[range, ...]:
        return tuple(range(count) for count in self._fewest[stage :: self._layout.pp])

    def _stage_need(
        self,
        allowance: _Allowance,
        ranks_by_stage: dict[int, list[int]],
        stage: int,
        ranges: tuple[range, ...],
    ) -> float:
        need = 0.0
        for rank in ranks_by_stage[stage]:
            plan = self._plan(rank, ranges)
            if plan.step and not allowance.cache:
                need += plan.least_bytes + allowance.working * (plan.step.total - plan.working.gathered)
                continue
            need += plan.held_bytes + plan.copy_bytes + plan.working.gathered + (plan.cache_bytes or 0)
            need += allowance.working * (plan.working.total - plan.working.gathered)
            if not plan.cache_bytes and self._planner.blueprint.task.name == "generate":
                share = CACHE_SHARE if allowance.working == 1 else TIGHT_CACHE_SHARE
                need += allowance.cache * plan.longest_sequence_bytes / share
        return need

    def _plan(self, rank: int, ranges: Sequence[range]) -> RankPlan:
        """The plan of these ranges, or of others with the same kinds of layers."""
        kinds = self._planner.parts(rank).kinds
        key = (rank, *(kinds[layers.start : layers.stop] for layers in ranges))
        if key not in self._plans:
            self._plans[key] = self._planner.rank_with(self._layout, rank, ranges)
        return self._plans[key]
