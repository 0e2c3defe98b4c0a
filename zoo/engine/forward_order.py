"""The order in which a stage runs micro-batches that have no backward pass."""

from collections.abc import Iterator

from zoo.definition.network import LayerRange
from zoo.engine.stage import Stage


def forward_order(stage: Stage, microbatch_count: int) -> Iterator[tuple[LayerRange, int]]:
    """Each range of `stage` with each micro-batch's index. Every stage must run through all of them.

    The micro-batches go in rounds, and a round passes along the stages once for each of a stage's ranges.
    """
    pp = stage.mesh.pp
    ranges = stage.network.ranges
    # A send never waits, so a fast first stage would fill its memory with outputs that a slower stage has yet
    # to read. It therefore keeps at most this many micro-batches ahead of the last stage.
    most_ahead = 2 * pp.size
    is_first = pp.size > 1 and stage.network.first
    is_last = pp.size > 1 and stage.network.last
    for round_start in range(0, microbatch_count, pp.size):
        indices = range(round_start, min(round_start + pp.size, microbatch_count))
        for layer_range in ranges:
            for index in indices:
                if is_first and layer_range.first and index >= most_ahead:
                    with stage.timeline.wait("wait for the last stage"):
                        pp.fetch(pp.size - 1)
                yield layer_range, index
                if is_last and layer_range.last and index + most_ahead < microbatch_count:
                    pp.post(None, 0)
