"""The installed torch's orders do each pass once, cannot deadlock, and hold few micro-batches."""

from collections import Counter

import pytest

from parallel.mesh import PIPELINES, Layout
from zoo.training.pipeline.order import Action, stage_orders

SIZES = [(pp, count) for pp in (2, 3, 4, 7) for count in range(1, 24)]


def needs(action, range_count):
    kind, number, microbatch = action
    if kind == "forward":
        return [Action("forward", number - 1, microbatch)] if number else []
    if kind == "weights":
        return [Action("backward", number, microbatch)]
    later = [Action("backward", number + 1, microbatch)] if number + 1 < range_count else []
    return [Action("forward", number, microbatch), *later]


def idle_share(pipeline, pp, count):
    """Replays the orders, with free transfers and the same time for each of the three kinds of product."""
    orders = stage_orders(pipeline, pp, count)
    range_count = Layout(pp=pp, pipeline=pipeline).range_count
    times = {"forward": 1, "backward": 1 if pipeline == "zero-bubble" else 2, "weights": 1}
    ends, clocks, places = {}, [0] * pp, [0] * pp
    while len(ends) < sum(map(len, orders)):
        before = len(ends)
        for stage, order in enumerate(orders):
            for action in order[places[stage] :]:
                if not all(need in ends for need in needs(action, range_count)):
                    break
                start = max([clocks[stage], *(ends[need] for need in needs(action, range_count))])
                clocks[stage] = ends[action] = start + times[action.kind]
                places[stage] += 1
        assert len(ends) > before, f"deadlock at pp={pp} with {count} micro-batches"
    return 1 - 3 * count * range_count / pp / max(clocks)


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_any_number_of_microbatches_runs_each_pass_once_on_its_stage(pipeline):
    kinds = ["forward", "backward"] + ["weights"] * (pipeline == "zero-bubble")
    for pp, count in SIZES:
        layout = Layout(pp=pp, pipeline=pipeline)
        for stage, order in enumerate(stage_orders(pipeline, pp, count)):
            numbers = layout.range_numbers(stage)
            expected = [
                (kind, number, index) for kind in kinds for number in numbers for index in range(count)
            ]
            assert Counter(order) == Counter(expected)
        assert idle_share(pipeline, pp, count) < 1


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_what_a_stage_holds_does_not_grow_with_the_number_of_microbatches(pipeline):
    last_kind = "weights" if pipeline == "zero-bubble" else "backward"
    for pp, count in [*SIZES, (2, 101), (4, 211)]:
        for stage, order in enumerate(stage_orders(pipeline, pp, count)):
            # Two ranges each hold half of a stage's share of a micro-batch.
            most = {"1f1b": pp - stage, "interleaved": 3 * pp - 2 * stage - 1, "zero-bubble": 3 * pp - 1}[
                pipeline
            ]
            held = 0
            for action in order:
                held += (action.kind == "forward") - (action.kind == last_kind)
                assert held <= most


def test_each_schedule_idles_less_than_the_one_before():
    shares = [idle_share(pipeline, 4, 8) for pipeline in PIPELINES]
    assert shares == pytest.approx([3 / 11, 3 / 19, 1 / 17])
