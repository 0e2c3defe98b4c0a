"""When each pass of a schedule would run, if all products took equal times and sending took none."""

from collections import deque
from collections.abc import Sequence

from zoo.training.pipeline.order import Action


def timetable(orders: Sequence[Sequence[Action]]) -> dict[Action, range]:
    """The ticks during which each action runs."""
    actions = {action for order in orders for action in order}
    times: dict[Action, range] = {}
    waiting = [deque(order) for order in orders]
    clocks = [0] * len(orders)
    while any(waiting):
        for stage, order in enumerate(waiting):
            while order:
                action = order[0]
                sender = sender_of(action)
                if sender in actions and sender not in times:
                    break
                start = max(clocks[stage], times[sender].stop if sender in times else 0)
                # A backward pass has two products, unless another action makes those of the weights.
                is_whole_backward = (
                    action.kind == "backward" and action._replace(kind="weights") not in actions
                )
                clocks[stage] = start + (2 if is_whole_backward else 1)
                times[order.popleft()] = range(start, clocks[stage])
    return times


def sender_of(action: Action) -> Action | None:
    """The action whose output `action` takes. At the model's two ends, no stage has such an action."""
    if action.kind == "weights":
        return None
    return action.downstream(-1)
