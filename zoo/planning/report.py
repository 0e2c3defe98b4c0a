"""What `zoo plan` prints for people."""

import textwrap
from collections.abc import Sequence
from itertools import groupby

from zoo.core.devices import is_gpu
from zoo.planning.picture import draw_split, ranges_text, span_text
from zoo.planning.plan import Plan, RankPlan, size_text
from zoo.planning.recommend import Recommendation
from zoo.planning.speed import CPU_SPEEDS, GPU_SPEEDS

_MOST_TABLES = 6
_BAR_WIDTH = 20
_TEXT_WIDTH = 100
_MOST_ROWS = 12
_RANKS_WIDTH = 11
_GAP = "  …"
_ROW = "{:<{width}}{:>5}{:>4}{:>11}{:>11}{:>11}{:>11}"
_RANKING_ROW = "  {:<{width}}{:>10}{:>11}{:>12}{:>9}{:>6}"
_LEAST_LAYERS_WIDTH = 9
_LEGEND = "█ weights   ▒ gradients and optimizer state   ░ working memory   · free"


def plans_text(recommendation: Recommendation, hardware: str) -> str:
    """The verdict, a picture of the best plan or of the only one, and tables."""
    plans, best, reason, notes = recommendation
    verdict = f"Recommended: {best.name}, because {reason}." if best else f"On {hardware}, {reason}."
    sections = ["\n".join([verdict, *notes])]
    if not plans:
        return sections[0]

    # The nearer a layout is to fitting, and the less it splits the model, the more it is worth a look.
    first, *others = sorted(
        plans, key=lambda plan: (plan is not best, max(plan.fullness, 1), plan.layout.replica_size)
    )
    if best or not others:
        sections.append(draw_split(first))
    if first.step:
        sections += [_table(first), _LEGEND, _ranking(plans), _assumptions(first)]
    else:
        sections += [*map(_table, [first, *others][:_MOST_TABLES]), _LEGEND]
        if len(plans) > _MOST_TABLES:
            sections.append("There are more layouts. --tp and --pp choose among them.")
    return "\n\n".join(sections)


def _ranking(plans: Sequence[Plan]) -> str:
    width = max(len(plan.name) for plan in plans)
    lines = [_RANKING_ROW.format("layout", "peak", "a step", "arithmetic", "traffic", "idle", width=width)]
    for plan in plans:
        assert plan.time is not None
        shares = [f"{seconds / plan.time.total:.0%}" for seconds in plan.time]
        figures = (size_text(plan.peak_bytes), f"{plan.time.total:,.2f} s", *shares)
        row = _RANKING_ROW.format(plan.name, *figures, width=width)
        lines.append(row if plan.fits else f"{row}  does not fit")
    return "\n".join(lines)


def _assumptions(plan: Plan) -> str:
    step = plan.step
    assert step is not None
    text = (
        f"A step has {step.tokens(plan.layout.size):,} tokens, in samples of {step.microbatch_tokens:,}, "
        f"{'with' if step.checkpointing else 'without'} activation checkpointing. "
        f"Its time is an estimate for hosts of {plan.gpus_per_host} ranks."
    )
    for on_gpu in sorted({is_gpu(rank.device) for rank in plan.ranks}):
        speeds = GPU_SPEEDS if on_gpu else CPU_SPEEDS
        text += (
            f" It assumes that a {'GPU' if on_gpu else 'CPU rank'} "
            f"reaches {speeds.arithmetic / 1e12:g} TFLOP/s, "
            f"and sends {speeds.within_host / 1e9:g} GB/s within its host "
            f"and {speeds.between_hosts / 1e9:g} GB/s to others."
        )
    if plan.ranks[0].experts:
        text += " All experts are taken to get equally many tokens."
    return textwrap.fill(text, _TEXT_WIDTH)


def _table(plan: Plan) -> str:
    """Neighbours with the same figures share a line, and later ranks that repeat a line are left out."""
    verdict = "fits" if plan.step else f"room to cache {plan.cache_tokens():,} tokens"
    width = max(_LEAST_LAYERS_WIDTH, *(len(ranges_text(rank.ranges)) + 1 for rank in plan.ranks))
    titles = ("layers", "heads", "KV", "weights", "state", "working", "free")
    header = f"  {'ranks':<{_RANKS_WIDTH}}" + _ROW.format(*titles, width=width)
    lines = [f"{plan.name}: {verdict if plan.fits else 'does not fit'}", header]

    are_unequal = len({_hardware_text(rank) for rank in plan.ranks}) > 1

    def figures(number: int) -> tuple[int, str]:
        rank = plan.ranks[number]
        hardware = f"  {_hardware_text(rank)}" if are_unequal else ""
        return plan.layout.coordinates(number).dp, _figures(rank, width) + hardware

    spans: dict[str, range] = {}  # by their figures, the first ranks in a row that have them
    for (_, text), group in groupby(range(len(plan.ranks)), figures):
        alike = list(group)
        spans.setdefault(text, range(alike[0], alike[-1] + 1))
    rows = list(spans.items())
    fullest = max(rows, key=lambda row: plan.ranks[row[1].start].fullness)
    for index, (text, numbers) in enumerate(rows):
        if len(rows) <= _MOST_ROWS or index < 2 or (text, numbers) in (fullest, rows[-1]):
            lines.append(f"  {span_text(numbers):<{_RANKS_WIDTH}}{text}")
        elif lines[-1] != _GAP:
            lines.append(_GAP)
    return "\n".join([*lines, *(f"  {remark}" for remark in _remarks(plan))])


def _remarks(plan: Plan) -> list[str]:
    remarks = []
    if plan.tp_spans_hosts:
        remarks.append(f"tp crosses between hosts of {plan.gpus_per_host} ranks, which is slow")
    if host_bytes := max(rank.host_bytes for rank in plan.ranks):
        remarks.append(f"a rank also keeps up to {size_text(host_bytes)} in its host's memory")
    if copy_bytes := max(rank.copy_bytes for rank in plan.ranks):
        tokens = plan.cache_tokens()
        room = (
            f"which leaves room to cache {tokens:,} tokens" if tokens else "which leaves no room for a cache"
        )
        remarks.append(
            f"to generate or score, a rank also copies up to {size_text(copy_bytes)} of weights, {room}"
        )
    elif plan.step:
        remarks.append(f"to generate, there is room to cache {plan.cache_tokens():,} tokens")
    if sequence_bytes := max(rank.sequence_bytes for rank in plan.ranks):
        remarks.append(f"each sequence also holds up to {size_text(sequence_bytes)} on a rank")
    return remarks


def _memory(rank: RankPlan) -> int:
    assert rank.memory is not None
    return rank.memory


def _hardware_text(rank: RankPlan) -> str:
    return f"{size_text(_memory(rank))} {'GPU' if is_gpu(rank.device) else 'CPU'}"


def _figures(rank: RankPlan, layers_width: int) -> str:
    memory = _memory(rank)
    working_bytes = (rank.step or rank.working).total
    used_bytes = rank.held_bytes + working_bytes
    figures = _ROW.format(
        ranges_text(rank.ranges),
        len(rank.heads),
        len(rank.kv_heads),
        size_text(rank.weight_bytes),
        size_text(rank.state_bytes) if rank.state_bytes else "-",
        size_text(working_bytes),
        size_text(memory - used_bytes) if used_bytes < memory else "none",
        width=layers_width,
    )
    bar = ""
    for mark, end in ("█", rank.weight_bytes), ("▒", rank.held_bytes), ("░", used_bytes), ("·", memory):
        bar = bar.ljust(min(round(_BAR_WIDTH * end / memory), _BAR_WIDTH), mark)
    return f"{figures}  {bar}"
