"""What `zoo plan --json` prints."""

from collections import defaultdict
from dataclasses import asdict, replace
from typing import Any

from zoo.planning.plan import Plan, RankPlan
from zoo.planning.recommend import Recommendation

_VERSION = 2


def plans_document(recommendation: Recommendation, memory: int) -> dict[str, Any]:
    """`memory` is that of the smallest rank."""
    plans, best, reason, notes = recommendation
    return {
        "version": _VERSION,
        "memory": memory,
        "recommended": _layout_document(best) if best else None,
        "reason": reason,
        "notes": notes,
        "step": _step_document(plans[0]) if plans else None,
        "layouts": [_plan_document(plan) for plan in plans],
    }


def _layout_document(plan: Plan) -> dict[str, int]:
    return {
        "tp": plan.tp,
        "cp": plan.cp,
        "pp": plan.pp,
        "dp": plan.dp,
        "expert_parallel": plan.expert_parallel,
    }


def _step_document(plan: Plan) -> dict[str, Any] | None:
    """As keywords of `zoo.plan`."""
    if plan.step is None:
        return None
    return {
        "microbatch_tokens": plan.step.microbatch_tokens,
        "batch_tokens": plan.step.tokens(plan.layout.size),
        "activation_checkpointing": plan.step.checkpointing,
        "offload": plan.offload,
    }


def _plan_document(plan: Plan) -> dict[str, Any]:
    # Ranks that differ only in which experts they have share an entry.
    numbers_by_rank = defaultdict(list)
    for number, rank in enumerate(plan.ranks):
        numbers_by_rank[replace(rank, experts=range(0))].append(number)
    room = {"fits": plan.fits, "cache_tokens": plan.cache_tokens()}
    return {
        **_layout_document(plan),
        "pipeline": plan.layout.pipeline,
        "layers": plan.layers,
        **room,
        "at_work": room,
        "seconds": plan.time._asdict() if plan.time else None,
        "ranks": [_ranks_document(plan, rank, numbers) for rank, numbers in numbers_by_rank.items()],
    }


def _ranks_document(plan: Plan, rank: RankPlan, numbers: list[int]) -> dict[str, Any]:
    assert rank.memory is not None
    ranges = [_bounds(layers) for layers in rank.ranges]
    experts = [plan.ranks[number].experts for number in numbers]
    return {
        "numbers": numbers,
        "layers": ranges[0] if len(ranges) == 1 else None,
        **asdict(rank),
        "ranges": ranges,
        "heads": _bounds(rank.heads),
        "kv_heads": _bounds(rank.kv_heads),
        "experts": list(map(_bounds, experts)) if plan.expert_parallel > 1 else None,
        "total_bytes": rank.total_bytes,
        "free_bytes": rank.memory - rank.held_bytes,
    }


def _bounds(span: range) -> list[int]:
    return [span.start, span.stop]
