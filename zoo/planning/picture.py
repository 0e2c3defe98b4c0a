"""A plan drawn for the terminal: stages from top to bottom, and tp ranks from left to right."""

from collections.abc import Sequence
from itertools import zip_longest

from parallel.mesh import Coordinates
from zoo.planning.plan import Plan, size_text

_MOST_COLUMNS = 4
_MOST_STAGES = 6
_BAR_WIDTH = 18


def draw_split(plan: Plan) -> str:
    """One replica's ranks, each with its weights and heads. The middle of a large layout is left out."""
    tp_ranks = _abridged(plan.tp, _MOST_COLUMNS)
    stages = _abridged(plan.pp, _MOST_STAGES)
    rows = []
    for stage in stages:
        cells = [_cell(plan, tp_rank, stage) for tp_rank in tp_ranks]
        rows.append([_stage_label(plan, stage), *cells])

    widths = [max(len(line) for cell in column for line in cell) for column in zip(*rows, strict=True)]
    label_width, *cell_widths = widths
    dashes = ["─" * (width + 2) for width in cell_widths]

    def rule(left: str, middle: str, right: str) -> str:
        return " " * (label_width + 1) + left + middle.join(dashes) + right

    lines = [rule("┌", "┬", "┐")]
    for row in rows:
        for texts in zip_longest(*row, fillvalue=""):
            padded = [text.ljust(width) for text, width in zip(texts, widths, strict=True)]
            lines.append(" │ ".join(padded) + " │")
        lines.append(rule("├", "┼", "┤"))
    lines[-1] = rule("└", "┴", "┘")
    lines += [" " * (label_width + 1) + caption for caption in _captions(plan)]
    return "\n".join(lines)


def span_text(span: range) -> str:
    return f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0])


def ranges_text(ranges: Sequence[range]) -> str:
    """A stage's layers, such as "0-3, 8-11"."""
    return ", ".join(span_text(layers) for layers in ranges if layers) or "none"


def _captions(plan: Plan) -> list[str]:
    captions = []
    if plan.cp > 1:
        captions.append(f"× {plan.cp} that share each sample's tokens")
    if plan.dp > 1:
        captions.append(f"× {plan.dp} replicas")
    if plan.layout.experts_span_replicas:
        expert_count = max(rank.experts.stop for rank in plan.ranks)
        captions.append(f"{plan.expert_parallel} ranks of a stage divide a layer's {expert_count} experts")
    return captions


def _abridged(count: int, most: int) -> Sequence[int | None]:
    """The numbers below `count`. If they are more than `most`, None stands for those before the last."""
    if count <= most:
        return range(count)
    return [*range(most - 2), None, count - 1]


def _stage_label(plan: Plan, stage: int | None) -> list[str]:
    if stage is None:
        return ["…"]
    ranges = plan.layout.stage_ranges(stage)
    layers = f"layers {ranges_text(ranges)}" if any(ranges) else "no layers"
    before = "embedding" if stage == 0 else "↓"
    after = "output" if stage == plan.pp - 1 else "↓"
    return [before, layers, after]


def _cell(plan: Plan, tp_rank: int | None, stage: int | None) -> list[str]:
    if stage is None:
        return ["…"]
    if tp_rank is None:
        return ["", "…"]
    number = plan.layout.rank_at(Coordinates(tp_rank, stage))
    rank = plan.ranks[number]
    head_count = plan.ranks[-1].heads.stop
    lines = [
        f"rank {number}: {size_text(rank.weight_bytes)}",
        f"heads {span_text(rank.heads)}, KV {span_text(rank.kv_heads)}",
        _bar(rank.heads, head_count),
    ]
    if plan.expert_parallel > 1:
        lines.append(f"experts {ranges_text([rank.experts])}")
    return lines


def _bar(heads: range, head_count: int) -> str:
    """Where a rank's `heads` lie among all of the model's."""
    start = heads.start * _BAR_WIDTH // head_count
    stop = max(heads.stop * _BAR_WIDTH // head_count, start + 1)
    return ("·" * start + "█" * (stop - start)).ljust(_BAR_WIDTH, "·")
