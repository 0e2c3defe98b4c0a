"""Which of the layouts that fit in a given memory to choose."""

from collections.abc import Sequence
from typing import NamedTuple

from zoo.planning.plan import Plan, size_text
from zoo.planning.planner import Planner

_HOST_GPUS = 8  # tp needs the fast links within a host
_SPARE_SHARE = 0.25  # of the memory, which is worth keeping for the cache
_RANK_COUNTS = [1, 2, 3, 4, 6, *(2**power for power in range(3, 11))]


class Recommendation(NamedTuple):
    plan: Plan
    reason: str


def recommend(plans: Sequence[Plan], memory: int) -> Recommendation | None:
    """The layout to use where each rank has `memory`, or None if none fits."""
    fitting = [plan for plan in plans if plan.peak_bytes < memory]
    if not fitting:
        return None
    within_a_host = [plan for plan in fitting if plan.tp <= _HOST_GPUS]
    candidates = within_a_host or fitting
    roomy = [plan for plan in candidates if plan.peak_bytes <= memory * (1 - _SPARE_SHARE)]
    if not roomy:
        best = min(candidates, key=lambda plan: plan.peak_bytes)
        room = size_text(memory - best.peak_bytes)
        return Recommendation(best, f"all layouts are tight, and this leaves the most room, {room}")
    best = min(roomy, key=lambda plan: (plan.layout.replica_size, _has_uneven_heads(plan), plan.pp))
    reason = (
        f"it splits the model least while every rank keeps at least {_SPARE_SHARE:.0%} of its memory free"
    )
    if best.tp > 1:
        reason += ", and tp shortens each token's time where pp does not"
    return Recommendation(best, reason)


def smallest_fitting(planner: Planner, memory: int) -> Plan | None:
    """A layout on few ranks of `memory` each, or None if no number of them will do."""
    for rank_count in _RANK_COUNTS:
        if rank_count * memory < planner.least_total_bytes:
            continue
        plans = list(planner.plans(rank_count, replicated=False, most_tp=_HOST_GPUS))
        if recommendation := recommend(plans, memory):
            return recommendation.plan
    return None


def _has_uneven_heads(plan: Plan) -> bool:
    return len({len(rank.heads) for rank in plan.ranks}) > 1
