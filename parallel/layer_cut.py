"""Cuts a model's layers into the ranges that the stages hold. These are pure functions of numbers.

The best cut is the one whose slowest stage is fastest, among those that fit. Where each stage has one range
and a memory of its own, dynamic programming finds it exactly. Two ranges on a stage, or several stages in one
memory, tie distant parts of the model together. The exact cut of a simpler problem is then the start, and
layers move one at a time for as long as that helps.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from parallel.mesh import Layout

_TIE = 1e-12  # sums that differ by less than this share differ only by rounding
# Up to this many ranges, every move is tried. Beyond, only the likeliest are, so that the search stays quick.
_MOST_GIVERS = 16

# Whether a stage can hold these consecutive layers.
_Holds = Callable[[int, range], bool]


class Costs(NamedTuple):
    """The time that one stage would take for each part of the model, in any unit."""

    layers: Sequence[float]
    first: float = 0  # what comes before the layers, which counts only on the first stage
    last: float = 0  # what comes after them, which counts only on the last

    def times(self, factor: float) -> "Costs":
        return Costs([cost * factor for cost in self.layers], self.first * factor, self.last * factor)


class Room(NamedTuple):
    """A memory of `size` bytes that `stages` draw on."""

    size: float
    stages: Sequence[int]
    # What a stage takes of it with these ranges. More layers never take less.
    need: Callable[[int, tuple[range, ...]], float]

    def excess(self, ranges: Sequence[range], pp: int) -> float:
        """The bytes by which a whole cut overfills it."""
        needed = sum(self.need(stage, tuple(ranges[stage::pp])) for stage in self.stages)
        return max(needed - self.size, 0)


def ranges_of(counts: Sequence[int]) -> list[range]:
    """Consecutive ranges of those lengths, from layer 0 on."""
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]


def least_counts(layout: Layout, depth: int, empty_ends: Sequence[bool] = (False, False)) -> list[int]:
    """The fewest layers of each range. `empty_ends` says whether the first and the last may have none."""
    if layout.pp > depth:
        raise ValueError(f"pp={layout.pp} is more than the model's {depth} layers")
    # A model with too few layers for all ranges still has one for each stage.
    filled_count = layout.range_count if depth >= layout.range_count else layout.pp
    counts = [int(number < filled_count) for number in range(layout.range_count)]
    for end, may_be_empty in zip((0, -1), empty_ends, strict=True):
        if may_be_empty:
            counts[end] = 0
    return counts


def cut_layers(
    costs: Sequence[Costs], least: Sequence[int], rooms: Sequence[Room] = ()
) -> list[range] | None:
    """The ranges of the best cut, or None if none was found that fits the `rooms`.

    `costs` has an entry for each stage. `least` has the fewest layers of each range, of which there are one
    or two for each stage. Range `i` is on stage `i % pp`.
    """
    pp = len(costs)
    ranges_per_stage = len(least) // pp
    least_by_stage = [sum(least[stage::pp]) for stage in range(pp)]
    is_exact = ranges_per_stage == 1 and all(len(room.stages) == 1 for room in rooms)

    totals = _best_totals(costs, least_by_stage, _holds_in_shares(rooms, least, pp))
    if totals is None and (is_exact or len(least) > _MOST_GIVERS):
        return None
    if totals is not None and is_exact:
        return ranges_of(totals)

    # Moves may yet find a cut where the simpler problem has none.
    totals = totals or _best_totals(costs, least_by_stage, holds=None)
    assert totals is not None
    counts = totals if ranges_per_stage == 1 else _divide_totals(totals, costs, least)
    return _Moves(costs, least, rooms).improve(counts)


def _holds_in_shares(rooms: Sequence[Room], least: Sequence[int], pp: int) -> _Holds | None:
    """Stages that share a room each get what they need with no layers, and an equal part of the rest."""
    if not rooms:
        return None
    ranges_per_stage = len(least) // pp
    no_layers = (range(0),) * ranges_per_stage
    shares: list[list[tuple[Room, float]]] = [[] for _ in range(pp)]
    for room in rooms:
        fixed_needs = {stage: room.need(stage, no_layers) for stage in room.stages}
        spare = (room.size - sum(fixed_needs.values())) / len(room.stages)
        for stage, fixed_need in fixed_needs.items():
            shares[stage].append((room, fixed_need + spare))

    def holds(stage: int, layers: range) -> bool:
        half = len(layers) // 2
        ranges = (layers,) if ranges_per_stage == 1 else (layers[:half], layers[half:])
        return all(room.need(stage, ranges) <= share for room, share in shares[stage])

    return holds


def _best_totals(costs: Sequence[Costs], least: Sequence[int], holds: _Holds | None) -> list[int] | None:
    """Each stage's number of layers in the best cut into one range for each, or None if there is none.

    A boundary is known by its *surplus*: how many layers lie before it beyond the `least` of those stages.
    """
    pp = len(costs)
    surplus = np.arange(len(costs[0].layers) - sum(least) + 1)
    earliest = [0, *accumulate(least)]
    furthest = [np.full_like(surplus, surplus[-1])] * pp
    if holds:
        furthest = [_furthest_stops(holds, stage, earliest, len(surplus)) for stage in range(pp)]

    def stage_times(stage: int) -> np.ndarray:
        """By the surplus at the stage's start and at its stop. What it cannot hold takes for ever."""
        before = np.cumsum([0, *costs[stage].layers], dtype=float)
        times = before[earliest[stage + 1] + surplus] - before[earliest[stage] + surplus, None]
        times += _end_cost(costs[stage], stage, pp)
        is_allowed = (surplus >= surplus[:, None]) & (surplus <= furthest[stage][:, None])
        return np.where(is_allowed, times, np.inf)

    at_start = np.where(surplus == 0, 0, np.inf)
    slowest = at_start
    for stage in range(pp):
        slowest = np.maximum(slowest[:, None], stage_times(stage)).min(0)
    if np.isinf(slowest[-1]):
        return None

    # Of the cuts with that slowest stage, the most even one has the least sum of squared times.
    squares = at_start
    best_starts = []
    for stage in range(pp):
        times = stage_times(stage)
        sums = squares[:, None] + np.where(times <= slowest[-1] * (1 + _TIE), times**2, np.inf)
        squares = sums.min(0)
        # Of starts that are equally good, the latest wins.
        is_best = sums <= squares * (1 + _TIE)
        best_starts.append(surplus[-1] - is_best[::-1].argmax(0))

    totals = []
    stop = surplus[-1]
    for stage in reversed(range(pp)):
        start = best_starts[stage][stop]
        totals.append(least[stage] + int(stop - start))
        stop = start
    return totals[::-1]


def _furthest_stops(holds: _Holds, stage: int, earliest: Sequence[int], surplus_count: int) -> np.ndarray:
    """For each surplus at a stage's start, the largest at its stop. If nothing fits, that is below it."""
    stops = []
    stop = -1
    for start in range(surplus_count):
        stop = max(stop, start - 1)  # a later start reaches at least as far
        first_layer = earliest[stage] + start
        while stop + 1 < surplus_count and holds(stage, range(first_layer, earliest[stage + 1] + stop + 1)):
            stop += 1
        stops.append(stop)
    return np.array(stops)


def _end_cost(costs: Costs, number: int, count: int) -> float:
    """What the range or stage `number` of `count` bears besides its layers."""
    return costs.first * (number == 0) + costs.last * (number == count - 1)


def _divide_totals(totals: Sequence[int], costs: Sequence[Costs], least: Sequence[int]) -> list[int]:
    """The counts of two ranges for each stage, which would take equal times if all layers were alike."""
    pp = len(totals)
    early_counts = []
    for stage, total in enumerate(totals):
        layer_cost = float(np.mean(costs[stage].layers)) or 1
        early_end_cost = _end_cost(costs[stage], stage, 2 * pp)
        late_end_cost = _end_cost(costs[stage], stage + pp, 2 * pp)
        count = round((total + (late_end_cost - early_end_cost) / layer_cost) / 2)
        early_counts.append(min(max(count, least[stage]), total - least[stage + pp]))
    late_counts = [total - count for total, count in zip(totals, early_counts, strict=True)]
    return early_counts + late_counts


class _Moves:
    """Improves a cut by taking a layer from one range and giving one to another. The ranges between shift."""

    def __init__(self, costs: Sequence[Costs], least: Sequence[int], rooms: Sequence[Room]) -> None:
        self._pp = len(costs)
        self._least = least
        self._rooms = rooms
        self._rooms_of_stage = [[room for room in rooms if stage in room.stages] for stage in range(self._pp)]
        count = len(least)
        self._stages = np.arange(count) % self._pp
        self._cost_before = np.cumsum([[0, *stage.layers] for stage in costs], axis=1, dtype=float)
        self._end_costs = np.array([_end_cost(costs[at % self._pp], at, count) for at in range(count)])

    def improve(self, counts: list[int]) -> list[range] | None:
        while better := self._better(counts):
            counts = better
        return None if self._excess(counts) else ranges_of(counts)

    def _better(self, counts: list[int]) -> list[int] | None:
        """A cut that overfills the rooms less, or else one that fits and is faster."""
        excess = self._excess(counts)
        slowness = self._slowness(counts)
        for taker, moved in self._neighbours(counts):
            # Most moves fail because the taker is full, which is far quicker to check than the whole cut.
            if not excess and self._overfills(taker, moved):
                continue
            if excess and self._excess(moved) < excess:
                return moved
            if not excess and self._slowness(moved) < slowness and not self._excess(moved):
                return moved
        return None

    def _overfills(self, number: int, counts: list[int]) -> bool:
        """Whether the stage of the range `number` alone takes more than one of its rooms has."""
        stage = number % self._pp
        starts = {at: sum(counts[:at]) for at in range(stage, len(counts), self._pp)}
        ranges = tuple(range(start, start + counts[at]) for at, start in starts.items())
        return any(room.need(stage, ranges) > room.size for room in self._rooms_of_stage[stage])

    def _neighbours(self, counts: list[int]) -> Iterator[tuple[int, list[int]]]:
        """Each move's taker and result. The likeliest come first: from a full or slow stage to a fast one."""
        ranges = ranges_of(counts)
        full_stages = {
            stage for room in self._rooms if room.excess(ranges, self._pp) for stage in room.stages
        }
        range_times, stage_times = self._times(counts)

        def burden(number: int) -> tuple[bool, float, float]:
            stage = number % self._pp
            return stage in full_stages, stage_times[stage], range_times[number]

        takers = sorted(range(len(counts)), key=burden)
        givers = [number for number in reversed(takers) if counts[number] > self._least[number]]
        for giver in givers[:_MOST_GIVERS]:
            for taker in takers:
                moved = list(counts)
                moved[giver] -= 1
                moved[taker] += 1
                yield taker, moved

    def _times(self, counts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Those of the ranges, and those of the stages."""
        stops = np.cumsum(counts)
        starts = stops - counts
        range_times = self._cost_before[self._stages, stops] - self._cost_before[self._stages, starts]
        range_times += self._end_costs
        return range_times, range_times.reshape(-1, self._pp).sum(0)

    def _slowness(self, counts: Sequence[int]) -> list[float]:
        """What cuts are compared by: the stages' times from the slowest down, and then the ranges'."""
        range_times, stage_times = self._times(counts)
        return np.concatenate([np.sort(stage_times)[::-1], np.sort(range_times)[::-1]]).tolist()

    def _excess(self, counts: Sequence[int]) -> float:
        ranges = ranges_of(counts)
        return sum(room.excess(ranges, self._pp) for room in self._rooms)
