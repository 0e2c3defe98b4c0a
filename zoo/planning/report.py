"""What `zoo plan` prints of its plans: tables for people, and JSON for programs."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from zoo.core.devices import is_gpu
from zoo.planning.picture import draw_split, ranges_text, span_text
from zoo.planning.plan import Plan, RankPlan, size_text

_VERSION = 1
_BAR_WIDTH = 20
_ROW = "  {:<9}{:<{width}}{:>5}{:>4}{:>11}{:>11}{:>11}{:>11}"
_LEAST_LAYERS_WIDTH = 9
_LEGEND = "█ weights   ▒ gradients and optimizer state   ░ working memory   · room for the cache"


def plans_text(plans: Sequence[Plan], best: Plan | None) -> str:
    """A picture of the `best` plan, or of the only one, and then a table for each."""
    plans = sorted(plans, key=lambda plan: plan is not best)
    sections = [_table(plan) for plan in plans]
    if best or len(plans) == 1:
        sections.insert(0, draw_split(plans[0]))
    return "\n\n".join([*sections, _LEGEND])


def plans_document(plans: Sequence[Plan], best: Plan | None, reason: str, memory: int) -> dict[str, Any]:
    """`memory` is that of the smallest rank."""
    return {
        "version": _VERSION,
        "memory": memory,
        "recommended": _layout_document(best) if best else None,
        "reason": reason,
        "layouts": [_plan_document(plan) for plan in plans],
    }


def _layout_document(plan: Plan) -> dict[str, int]:
    return {"tp": plan.tp, "pp": plan.pp, "dp": plan.dp}


def _plan_document(plan: Plan) -> dict[str, Any]:
    """In version 1, `fits` and `cache_tokens` leave the working memory out, and `at_work` counts it."""
    tokens_at_rest = min(
        max(_free_at_rest(rank), 0) // max(rank.token_bytes, 1) for rank in plan.caching_ranks
    )
    return {
        **_layout_document(plan),
        "pipeline": plan.layout.pipeline,
        "layers": plan.layers,
        "fits": plan.at_rest().spare_bytes > 0,
        "cache_tokens": tokens_at_rest,
        "at_work": {"fits": plan.spare_bytes > 0, "cache_tokens": plan.cache_tokens()},
        "ranks": [_rank_document(rank) for rank in plan.ranks],
    }


def _rank_document(rank: RankPlan) -> dict[str, Any]:
    """In version 1, `layers` is one range, so a rank that has two gives null there."""
    ranges = [_bounds(layers) for layers in rank.ranges]
    return {
        "layers": ranges[0] if len(ranges) == 1 else None,
        **asdict(rank),
        "ranges": ranges,
        "heads": _bounds(rank.heads),
        "kv_heads": _bounds(rank.kv_heads),
        "free_bytes": _free_at_rest(rank),
    }


def _bounds(span: range) -> list[int]:
    return [span.start, span.stop]


def _memory(rank: RankPlan) -> int:
    assert rank.memory is not None
    return rank.memory


def _free_at_rest(rank: RankPlan) -> int:
    return _memory(rank) - rank.held_bytes


def _table(plan: Plan) -> str:
    """The ranks, with neighbours that hold the same amounts on one line. Like replicas are shown once."""
    verdict = f"room to cache {plan.cache_tokens():,} tokens" if plan.spare_bytes > 0 else "does not fit"
    width = max(_LEAST_LAYERS_WIDTH, *(len(ranges_text(rank.ranges)) + 1 for rank in plan.ranks))
    titles = ("ranks", "layers", "heads", "KV", "weights", "state", "working", "free")
    lines = [f"{plan.name}: {verdict}", _ROW.format(*titles, width=width)]

    def amounts(number: int) -> tuple:
        rank = plan.ranks[number]
        return rank.ranges, len(rank.heads), rank.held_bytes, rank.cache_bytes, _hardware_text(rank)

    replica_size = plan.layout.replica_size
    numbers = range(len(plan.ranks))
    if all(amounts(number) == amounts(number % replica_size) for number in numbers):
        numbers = range(replica_size)
    are_unequal = len({_hardware_text(rank) for rank in plan.ranks}) > 1
    for _, group in groupby(numbers, amounts):
        alike = list(group)
        rank = plan.ranks[alike[0]]
        row = _row(range(alike[0], alike[-1] + 1), rank, width)
        lines.append(f"{row}  {_hardware_text(rank)}" if are_unequal else row)
    if sequence_bytes := max(rank.sequence_bytes for rank in plan.ranks):
        lines.append(f"  each sequence also holds up to {size_text(sequence_bytes)} on a rank")
    return "\n".join(lines)


def _hardware_text(rank: RankPlan) -> str:
    return f"{size_text(_memory(rank))} {'GPU' if is_gpu(rank.device) else 'CPU'}"


def _row(numbers: range, rank: RankPlan, layers_width: int) -> str:
    memory = _memory(rank)
    figures = _ROW.format(
        span_text(numbers),
        ranges_text(rank.ranges),
        len(rank.heads),
        len(rank.kv_heads),
        size_text(rank.weight_bytes),
        size_text(rank.state_bytes) if rank.state_bytes else "-",
        size_text(rank.working.total),
        size_text(memory - rank.needed_bytes) if rank.needed_bytes < memory else "none",
        width=layers_width,
    )
    bar = ""
    for mark, end in (
        ("█", rank.weight_bytes),
        ("▒", rank.held_bytes),
        ("░", rank.needed_bytes),
        ("·", memory),
    ):
        bar = bar.ljust(min(round(_BAR_WIDTH * end / memory), _BAR_WIDTH), mark)
    return f"{figures}  {bar}"
