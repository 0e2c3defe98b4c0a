"""The layouts of a number of ranks, and which of those that fit to choose."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from parallel.mesh import Layout
from zoo.core.devices import require_compatible_devices
from zoo.planning.cut import automatic_cut
from zoo.planning.memories import memories_of
from zoo.planning.plan import Plan, size_text
from zoo.planning.planner import Planner

_HOST_GPUS = 8  # tp needs the fast links within a host
_SPARE_SHARE = 0.25  # of the memory, which is worth keeping for the cache
_RANK_COUNTS = [1, 2, 3, 4, 6, *(2**power for power in range(3, 11))]


class Recommendation(NamedTuple):
    plan: Plan
    reason: str


def layouts_of(planner: Planner, rank_count: int, stages: int | None = None) -> Iterator[Layout]:
    """Every grid of that many ranks that the model's heads allow, with `stages` or with up to its depth."""
    blueprint = planner.blueprint
    for tp in range(1, min(rank_count, blueprint.family.heads.query) + 1):
        for pp in [stages] if stages else range(1, min(rank_count // tp, blueprint.family.depth) + 1):
            dp, spare_ranks = divmod(rank_count, tp * pp)
            if not spare_ranks:
                yield Layout(tp, pp, dp, pipeline=blueprint.layout.pipeline)


def plans_of(planner: Planner, layouts: Sequence[Layout], memory: int | None = None) -> list[Plan]:
    """The plans of those `layouts` that can be built. One without layers gets the automatic cut."""
    plans = []
    for layout in layouts:
        resized = planner.at(layout, memory)
        options = resized.options
        # The devices may not go together that way, or a part such as a vision tower may not split that far.
        with suppress(ValueError):
            require_compatible_devices(
                options.devices, layout, trainable=options.trainable, exact=planner.blueprint.exact
            )
            cut = layout if layout.layers else automatic_cut(resized, layout, memories_of(options))
            plans.append(resized.plan(cut))
    return plans


def recommend(plans: Sequence[Plan]) -> Recommendation | None:
    """The layout to use, or None if none fits. The plans know each rank's memory."""
    fitting = [plan for plan in plans if plan.spare_bytes > 0]
    if not fitting:
        return None
    within_a_host = [plan for plan in fitting if plan.tp <= _HOST_GPUS]
    candidates = within_a_host or fitting
    roomy = [plan for plan in candidates if _is_roomy(plan)]
    if not roomy:
        best = max(candidates, key=lambda plan: plan.spare_bytes)
        room = size_text(best.spare_bytes)
        return Recommendation(best, f"all layouts are tight, and this leaves the most room, {room}")
    best = min(roomy, key=lambda plan: (plan.layout.replica_size, _has_uneven_heads(plan), plan.pp))
    reason = (
        f"it splits the model least while every rank keeps at least {_SPARE_SHARE:.0%} of its memory free"
    )
    if best.tp > 1:
        reason += ", and tp shortens each token's time where pp does not"
    return Recommendation(best, reason)


def smallest_fitting(planner: Planner, memory: int, at_rest: bool = False) -> Plan | None:
    """A layout on few ranks of `memory` each, or None if no number of them will do.

    With `at_rest`, it need have no room for the working memory.
    """
    for rank_count in _RANK_COUNTS:
        if rank_count * memory < planner.least_total_bytes:
            continue
        layouts = [layout for layout in layouts_of(planner, rank_count) if layout.dp == 1]
        plans = plans_of(planner, [layout for layout in layouts if layout.tp <= _HOST_GPUS], memory)
        if recommendation := recommend([plan.at_rest() for plan in plans] if at_rest else plans):
            return recommendation.plan
    return None


def _is_roomy(plan: Plan) -> bool:
    return all(rank.needed_bytes <= (rank.memory or 0) * (1 - _SPARE_SHARE) for rank in plan.ranks)


def _has_uneven_heads(plan: Plan) -> bool:
    return len({len(rank.heads) for rank in plan.ranks}) > 1
