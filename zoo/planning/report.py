"""What `zoo plan` prints of its plans: tables for people, and JSON for programs."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from zoo.planning.picture import draw_split, span_text
from zoo.planning.plan import Plan, RankPlan, size_text

_VERSION = 1
_BAR_WIDTH = 20
_ROW = "  {:<9}{:<9}{:>5}{:>4}{:>11}{:>11}{:>11}{:>11}"
_LEGEND = "█ weights   ▒ gradients and optimizer state   ░ working memory   · room for the cache"


def plans_text(plans: Sequence[Plan], best: Plan | None, memory: int) -> str:
    """A picture of the `best` plan, or of the only one, and then a table for each."""
    plans = sorted(plans, key=lambda plan: plan is not best)
    sections = [_table(plan, memory) for plan in plans]
    if best or len(plans) == 1:
        sections.insert(0, draw_split(plans[0]))
    return "\n\n".join([*sections, _LEGEND])


def plans_document(plans: Sequence[Plan], best: Plan | None, reason: str, memory: int) -> dict[str, Any]:
    return {
        "version": _VERSION,
        "memory": memory,
        "recommended": _layout_document(best) if best else None,
        "reason": reason,
        "layouts": [_plan_document(plan, memory) for plan in plans],
    }


def _layout_document(plan: Plan) -> dict[str, int]:
    return {"tp": plan.tp, "pp": plan.pp, "dp": plan.dp}


def _plan_document(plan: Plan, memory: int) -> dict[str, Any]:
    """In version 1, `fits` and `cache_tokens` leave the working memory out, and `at_work` counts it."""
    tokens_at_rest = min(max(memory - rank.held_bytes, 0) // max(rank.token_bytes, 1) for rank in plan.ranks)
    return {
        **_layout_document(plan),
        "fits": plan.at_rest().peak_bytes < memory,
        "cache_tokens": tokens_at_rest,
        "at_work": {"fits": plan.peak_bytes < memory, "cache_tokens": plan.cache_tokens(memory)},
        "ranks": [_rank_document(rank, memory) for rank in plan.ranks],
    }


def _rank_document(rank: RankPlan, memory: int) -> dict[str, Any]:
    document = asdict(rank)
    for name, value in document.items():
        if isinstance(value, range):
            document[name] = [value.start, value.stop]
    document["free_bytes"] = memory - rank.held_bytes
    return document


def _table(plan: Plan, memory: int) -> str:
    """One replica's ranks, with neighbours that hold the same amounts on one line."""
    fits = plan.peak_bytes < memory
    verdict = f"room to cache {plan.cache_tokens(memory):,} tokens" if fits else "does not fit"
    lines = [f"{plan.name}: {verdict}"]
    lines.append(_ROW.format("ranks", "layers", "heads", "KV", "weights", "state", "working", "free"))

    def amounts(number: int) -> tuple:
        rank = plan.ranks[number]
        return rank.layers, len(rank.heads), rank.held_bytes

    for _, alike in groupby(plan.layout.replica_ranks(0), amounts):
        numbers = list(alike)
        lines.append(_row(range(numbers[0], numbers[-1] + 1), plan.ranks[numbers[0]], memory))
    if sequence_bytes := max(rank.sequence_bytes for rank in plan.ranks):
        lines.append(f"  each sequence also holds up to {size_text(sequence_bytes)} on a rank")
    return "\n".join(lines)


def _row(numbers: range, rank: RankPlan, memory: int) -> str:
    figures = _ROW.format(
        span_text(numbers),
        span_text(rank.layers),
        len(rank.heads),
        len(rank.kv_heads),
        size_text(rank.weight_bytes),
        size_text(rank.state_bytes) if rank.state_bytes else "-",
        size_text(rank.working.total),
        size_text(memory - rank.needed_bytes) if rank.needed_bytes < memory else "none",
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
