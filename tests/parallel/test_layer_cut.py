"""The cut of the layers, against a search of all cuts."""

from itertools import combinations_with_replacement, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parallel.layer_cut import Costs, Room, cut_layers, least_counts
from parallel.mesh import Layout


def all_cuts(depth, least):
    for inner in combinations_with_replacement(range(depth + 1), len(least) - 1):
        ranges = [range(*ends) for ends in pairwise([0, *inner, depth])]
        if all(len(layers) >= count for layers, count in zip(ranges, least, strict=True)):
            yield ranges


def range_times(ranges, costs):
    times = [
        sum(costs[at % len(costs)].layers[layer] for layer in layers) for at, layers in enumerate(ranges)
    ]
    times[0] += costs[0].first
    times[-1] += costs[-1].last
    return times


def slowest(ranges, costs):
    times = range_times(ranges, costs)
    return max(sum(times[stage :: len(costs)]) for stage in range(len(costs)))


def room(size, stages, layer_sizes, fixed=0):
    def need(stage, ranges):
        return fixed + sum(layer_sizes[layer] for layers in ranges for layer in layers)

    return Room(size, stages, need)


def fits(ranges, rooms, pp):
    return all(
        sum(room.need(stage, ranges[stage::pp]) for stage in room.stages) <= room.size for room in rooms
    )


@st.composite
def problems(draw, pipeline, alike=False, shared=False):
    """Stages of unequal speed and memory. The layers differ in cost and in size, unless they are `alike`."""
    depth = draw(st.integers(2, 8))
    pp = draw(st.integers(2, min(depth, 4 if pipeline == "1f1b" else 3)))

    def by_layer(most):
        if alike:
            return [draw(st.integers(1, most))] * depth
        return draw(st.lists(st.integers(0, most), min_size=depth, max_size=depth))

    ends = st.integers(0, 60)
    costs = [Costs(by_layer(20), draw(ends), draw(ends)) for _ in range(pp)]
    layer_sizes = by_layer(5)
    groups = [[stage] for stage in range(pp)]
    if shared:
        owners = draw(st.lists(st.integers(0, 1), min_size=pp, max_size=pp))
        groups = [[stage for stage in range(pp) if owners[stage] == owner] for owner in set(owners)]
    sizes = st.integers(0, sum(layer_sizes) + 6)
    rooms = [room(draw(sizes), stages, layer_sizes, draw(st.integers(0, 2))) for stages in groups]
    empty_ends = draw(st.tuples(st.booleans(), st.booleans()))
    return costs, least_counts(Layout(pp=pp, pipeline=pipeline), depth, empty_ends), rooms


def found_and_possible(costs, least, rooms):
    possible = [cut for cut in all_cuts(len(costs[0].layers), least) if fits(cut, rooms, len(costs))]
    found = cut_layers(costs, least, rooms)
    assert found is None or found in possible
    return found, possible


@settings(max_examples=200)
@given(problems("1f1b") | problems("interleaved", alike=True))
def test_no_cut_that_fits_has_a_faster_slowest_stage(problem):
    found, possible = found_and_possible(*problem)
    assert bool(found) == bool(possible)
    if found:
        assert slowest(found, problem[0]) == min(slowest(cut, problem[0]) for cut in possible)


@given(problems("1f1b", alike=True, shared=True) | problems("zero-bubble", alike=True, shared=True))
def test_stages_that_share_a_memory_fit_it_together_whenever_they_can(problem):
    found, possible = found_and_possible(*problem)
    assert bool(found) == bool(possible)
    if found:
        assert slowest(found, problem[0]) == min(slowest(cut, problem[0]) for cut in possible)


@given(problems("interleaved"))
def test_two_ranges_of_unlike_layers_fit_and_are_near_the_best(problem):
    costs, least, rooms = problem
    found_and_possible(costs, least, rooms)
    equal_stages = costs[:1] * len(costs)
    found, possible = found_and_possible(equal_stages, least, [])
    best = min(slowest(cut, equal_stages) for cut in possible)
    assert slowest(found, equal_stages) <= best + max(costs[0].layers)


def counts(costs, layout, rooms=()):
    least = least_counts(layout, len(costs.layers))
    return [len(layers) for layers in cut_layers([costs] * layout.pp, least, rooms)]


def test_equal_layers_are_spread_evenly_even_beside_a_slower_stage():
    assert counts(Costs([7] * 10), Layout(pp=4)) == [3, 3, 2, 2]
    assert counts(Costs([7] * 10, last=700), Layout(pp=4)) == [3, 3, 3, 1]


def test_the_stages_are_balanced_first_and_then_their_ranges():
    assert counts(Costs([1] * 30, last=8), Layout(pp=2, pipeline="interleaved")) in (
        [first, second, 19 - first, 11 - second] for first in (9, 10) for second in (9, 10)
    )


def test_a_model_with_fewer_layers_than_ranges_has_one_on_each_stage():
    found = counts(Costs([1] * 3), Layout(pp=3, pipeline="zero-bubble"))
    assert found == [1, 1, 1, 0, 0, 0]
    with pytest.raises(ValueError, match="pp=6 .* 5 layers"):
        least_counts(Layout(pp=6), 5)


@pytest.mark.parametrize("pipeline", ["1f1b", "interleaved"])
def test_hundreds_of_layers_and_stages(pipeline):
    """Every other stage holds only 3 layers, so the rest need 5."""
    rooms = [room(3 if stage % 2 else 400, [stage], [1] * 400) for stage in range(100)]
    found = counts(Costs([1] * 400), Layout(pp=100, pipeline=pipeline), rooms)
    assert [sum(found[stage::100]) for stage in range(100)] == [5, 3] * 50
