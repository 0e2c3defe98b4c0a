"""The check, before a load allocates anything, that the model fits in the memory at hand."""

from collections.abc import Sequence
from typing import NamedTuple

from parallel.layer_cut import Costs
from parallel.mesh import Layout
from zoo.planning.cut import automatic_cut
from zoo.planning.memories import Memory
from zoo.planning.plan import size_text
from zoo.planning.planner import Planner
from zoo.planning.recommend import smallest_fitting

_MOST_BYTES_PER_WEIGHT = 48  # with every copy, gradient and moment that training keeps


class _Shortage(NamedTuple):
    memory: Memory
    need: int


def fitting_cut(
    planner: Planner, memories: Sequence[Memory], is_listed: bool, timings: Sequence[Costs] | None = None
) -> Layout:
    """The blueprint's layout, with its own cut if the caller listed that, and else with the automatic one.

    Refuses it if the weights, the training state and the given caches exceed one of the `memories`.
    """
    layout = planner.blueprint.layout
    if not is_listed:
        layout = automatic_cut(planner, layout, memories, timings)
    if shortage := _worst_shortage(planner, layout, memories):
        raise ValueError(_refusal(planner, layout, memories, shortage))
    return layout


def _refusal(planner: Planner, layout: Layout, memories: Sequence[Memory], shortage: _Shortage) -> str:
    memory, need = shortage
    subject = f"tp={layout.tp}, pp={layout.pp}"
    if layout.pp > 1:
        subject += f" with layers={_counts(layout)}"
    needed, present = size_text(need), size_text(memory.size)
    if needed == present:
        needed, present = f"{need:,} bytes", f"{memory.size:,}"
    problem = f"{subject} needs {needed} of memory on one {memory.holder}, which has {present}"
    if layout.size > 1:
        problem += f" (rank{'s' * (len(memory.ranks) > 1)} {', '.join(map(str, memory.ranks))})"

    if layout.pp <= planner.blueprint.family.depth:
        other = automatic_cut(planner, layout, memories)
        if not _worst_shortage(planner, other, memories):
            return f"{problem}; layers={_counts(other)} would fit"
        if layout.pp > 1:
            problem += ", and no other cut was found that fits"
    return f"{problem}; {_advice(planner, layout, memories)}"


def _worst_shortage(planner: Planner, layout: Layout, memories: Sequence[Memory]) -> _Shortage | None:
    weight_count = planner.blueprint.weight_count + (planner.draft.weight_count if planner.draft else 0)
    most_for_a_rank = weight_count * _MOST_BYTES_PER_WEIGHT + max(
        size or 0 for size in planner.options.cache_sizes
    )
    if all(most_for_a_rank * len(memory.ranks) < memory.size for memory in memories):
        return None  # most loads are so far from the limit that they need no plan

    plan = planner.plan(layout)
    needs = [
        _Shortage(memory, sum(plan.ranks[rank].least_bytes for rank in memory.ranks)) for memory in memories
    ]
    worst = max(needs, key=lambda shortage: shortage.need - shortage.memory.size)
    return worst if worst.need > worst.memory.size else None


def _advice(planner: Planner, layout: Layout, memories: Sequence[Memory]) -> str:
    """Names a layout that would fit on ranks that are all alike. For unlike ones, gives the totals."""
    options = planner.options
    sorts = {(memory.holder, memory.size) for memory in memories}
    if len(sorts) > 1 or len(set(options.cache_sizes)) > 1 or options.any_on_gpu != options.all_on_gpus:
        plan = planner.plan(layout)
        needed = sum(plan.ranks[rank].least_bytes for memory in memories for rank in memory.ranks)
        present = sum(memory.size for memory in memories)
        return f"together the ranks need {size_text(needed)} and have {size_text(present)}"

    [(holder, size)] = sorts
    fitting = smallest_fitting(planner, size) or smallest_fitting(planner, size, at_rest=True)
    advice = f"tp={fitting.tp}, pp={fitting.pp} would fit" if fitting else "no layout would fit"
    if fitting and fitting.expert_parallel > 1:
        advice += " under expert_parallel=True"
    if holder != "rank":
        advice += f" with a {holder} for each rank"
    if cache_bytes := options.cache_sizes[0]:
        advice += f", at cache_bytes={cache_bytes}"
    return advice


def _counts(layout: Layout) -> list[int]:
    return [len(layers) for layers in layout.layers]
