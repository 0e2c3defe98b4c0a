"""The order of each stage's passes, as the schedules of `torch.distributed.pipelining` have it.

torch offers a schedule's order only through private names, and all of zoo's uses of those are here.
tests/training/test_pipeline_order.py checks the orders of the installed torch.
"""

import math
from collections import Counter, deque
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from parallel.mesh import Pipeline

# Under zero-bubble, "backward" gives the gradient of the input, and "weights" later those of the weights.
Kind = Literal["forward", "backward", "weights"]
_KINDS: dict[str, Kind] = {"FORWARD": "forward", "FULL_BACKWARD": "backward"}  # by torch's names


class Action(NamedTuple):
    kind: Kind
    range: int  # the number of a range of layers
    microbatch: int

    def downstream(self, ranges: int) -> "Action":
        """The same pass that many ranges further on, which for a backward pass is towards the embedding."""
        direction = 1 if self.kind == "forward" else -1
        return self._replace(range=self.range + direction * ranges)


@lru_cache(maxsize=16)
def stage_orders(pipeline: Pipeline, pp: int, microbatch_count: int) -> list[list[Action]]:
    """Each stage's actions.

    If pp does not divide the count of micro-batches, torch may refuse it, or hold more of them at once. So
    this takes the order for the next multiple of pp, and leaves out the surplus. No stage then waits for
    anything that it did not wait for before.
    """
    torch_orders = _torch_orders(pipeline, pp, math.ceil(microbatch_count / pp) * pp)

    orders = []
    for stage in range(pp):
        order = []
        # Every kind of pass takes a range's micro-batches in turn. They are counted here, because torch's
        # listing of 1F1B numbers the last stage's forward passes from 1.
        counts: Counter[tuple[Kind, int]] = Counter()
        for torch_action in filter(None, torch_orders[stage]):
            kind = _KINDS.get(torch_action.computation_type.name)
            if kind is None:
                continue
            microbatch = counts[kind, torch_action.stage_index]
            counts[kind, torch_action.stage_index] += 1
            if microbatch < microbatch_count:
                order.append(Action(kind, torch_action.stage_index, microbatch))
        if pipeline == "zero-bubble":
            order = _with_weight_actions(order, stage)
        orders.append(order)
    return orders


def _with_weight_actions(interleaved: list[Action], stage: int) -> list[Action]:
    """Zero-bubble's order. Each stage puts off enough weights' gradients to fill its wait at the end.

    torch's own zero-bubble order is made in the same way, but starts fewer micro-batches early. It has no
    slack for a range whose forward pass is long, as the last one's is with the loss, and then idles more
    than the interleaved order does. With this lag no stage holds more than the first does when interleaved.
    """
    lag = 2 * stage
    order = []
    waiting: deque[Action] = deque()
    for action in interleaved:
        order.append(action)
        if action.kind == "backward":
            waiting.append(action._replace(kind="weights"))
            if len(waiting) > lag:
                order.append(waiting.popleft())
    return [*order, *waiting]


def _torch_orders(pipeline: Pipeline, pp: int, microbatch_count: int) -> dict[int, list[Any]]:
    from torch.distributed import pipelining  # this takes seconds, so only a pipeline that trains imports it

    if pipeline == "1f1b":
        order = pipelining.Schedule1F1B(_outline(0, pp, pp), microbatch_count)._get_pipeline_order()
        assert order is not None
        return order

    class OrderOnly(pipelining.ScheduleInterleaved1F1B):
        def _prepare_schedule_with_comms(self, *args: Any, **options: Any) -> None:
            """zoo sends for itself, and torch takes quadratic time to place the sends."""

    first_stage = [_outline(number, 2 * pp, pp) for number in (0, pp)]
    return OrderOnly(first_stage, microbatch_count).pipeline_order


def _outline(number: int, range_count: int, pp: int) -> Any:
    """All that a schedule reads of one of torch's pipeline stages to work out its order."""
    return SimpleNamespace(
        stage_index=number, num_stages=range_count, group_size=pp, group_rank=0, submod=None
    )
