"""Chooses a layout for inference: the one that splits the model least, and leaves room for a cache."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from parallel.mesh import Layout
from zoo.planning.layouts import Axes, layouts_of, plans_of
from zoo.planning.plan import Plan, size_text, tp_spans_hosts
from zoo.planning.planner import Planner

_SPARE_SHARE = 0.25  # of the memory, which is worth keeping for the cache
_ENOUGH_PLANS = 16
_RANK_COUNTS = [1, 2, 3, 4, 6, *(2**power for power in range(3, 11))]


class Recommendation(NamedTuple):
    plans: Sequence[Plan]  # those that are worth showing
    best: Plan | None  # None if no layout fits
    reason: str  # why it is the best, or else what would fit
    notes: Sequence[str] = ()  # whole sentences


def recommend_for_inference(planner: Planner, rank_count: int, axes: Axes) -> Recommendation:
    """The planner knows each rank's memory."""
    layouts = list(layouts_of(planner, rank_count, axes))
    across_hosts = [layout for layout in layouts if tp_spans_hosts(layout, planner.gpus_per_host)]
    plans = _least_split(planner, [layout for layout in layouts if layout not in across_hosts])
    if not any(plan.fits for plan in plans):
        plans += _least_split(planner, across_hosts)
    plans.sort(key=lambda plan: (plan.tp, plan.pp))

    recommendation = _choose(plans)
    if recommendation.best:
        return recommendation
    reason = no_fit_text(axes)
    if planner.has_like_ranks and (larger := smallest_fitting(planner, planner.options.memory_sizes[0])):
        reason += f"; tp={larger.tp}, pp={larger.pp} would, on {len(larger.ranks)} GPUs"
    return recommendation._replace(reason=reason)


def no_fit_text(axes: Axes) -> str:
    return "no such layout fits" if any(axes) else "no layout fits"


def smallest_fitting(planner: Planner, memory: int | None, at_rest: bool = False) -> Plan | None:
    """One replica on few ranks of `memory` each, or None if no number of them will do.

    With `at_rest`, it need have no room for the working memory.
    """
    assert memory is not None
    axes = Axes(cp=1, dp=1, expert_parallel=planner.blueprint.layout.ep > 1 or 1)
    for rank_count in _RANK_COUNTS:
        if rank_count * memory < planner.least_total_bytes:
            continue
        layouts = layouts_of(planner, rank_count, axes)
        within_hosts = [layout for layout in layouts if not tp_spans_hosts(layout, planner.gpus_per_host)]
        plans = plans_of(planner, within_hosts, memory)
        if best := _choose([plan.at_rest() if at_rest else plan for plan in plans]).best:
            return best
    return None


def _least_split(planner: Planner, layouts: Iterable[Layout]) -> list[Plan]:
    """The plans of `layouts`. Of many, those that split the model further than it needs are left out."""
    plans: list[Plan] = []
    for layout in sorted(layouts, key=lambda layout: layout.replica_size):
        needed_size = next((plan.layout.replica_size for plan in plans if _is_roomy(plan)), layout.size)
        if len(plans) >= _ENOUGH_PLANS and layout.replica_size > needed_size:
            break
        plans += plans_of(planner, [layout])
    return plans


def _choose(plans: Sequence[Plan]) -> Recommendation:
    fitting = [plan for plan in plans if plan.fits]
    if not fitting:
        return Recommendation(plans, None, "")
    roomy = [plan for plan in fitting if _is_roomy(plan)]
    if not roomy:
        best = max(fitting, key=lambda plan: plan.spare_bytes)
        room = size_text(best.spare_bytes)
        return Recommendation(plans, best, f"all layouts are tight, and this leaves the most room, {room}")
    best = min(roomy, key=lambda plan: (plan.layout.replica_size, _has_uneven_heads(plan), plan.pp))
    reason = (
        f"it splits the model least while every rank keeps at least {_SPARE_SHARE:.0%} of its memory free"
    )
    if best.tp > 1:
        reason += ", and tp shortens each token's time where pp does not"
    return Recommendation(plans, best, reason)


def _is_roomy(plan: Plan) -> bool:
    return plan.fits and all(
        rank.needed_bytes <= (rank.memory or 0) * (1 - _SPARE_SHARE) for rank in plan.ranks
    )


def _has_uneven_heads(plan: Plan) -> bool:
    return len({len(rank.heads) for rank in plan.ranks}) > 1
