"""The layouts of a number of ranks that are worth a plan, and their plans."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from parallel.mesh import Layout
from zoo.core.devices import require_compatible_devices
from zoo.definition.shared_tokens import why_tokens_cannot_be_shared
from zoo.planning.cut import automatic_cut
from zoo.planning.memories import memories_of
from zoo.planning.plan import Plan
from zoo.planning.planner import Planner

_LEAST_CP_TOKENS = (
    1024  # with fewer of a micro-batch's tokens, a cp rank mostly waits for Python and the others
)


class Axes(NamedTuple):
    """The sizes that a layout must have. None leaves one open."""

    tp: int | None = None
    cp: int | None = None
    pp: int | None = None
    dp: int | None = None
    expert_parallel: int | bool | None = None  # True for the tp ranks
    layers: tuple[range, ...] = ()


def layouts_of(planner: Planner, rank_count: int, axes: Axes) -> Iterator[Layout]:
    """Every layout of that many ranks that the model's heads, depth and experts allow."""
    family = planner.blueprint.family
    pipeline = planner.blueprint.layout.pipeline
    most_cp = 1
    if planner.trains and not why_tokens_cannot_be_shared(planner.blueprint.whole):
        most_cp = max(planner.step.microbatch_tokens // _LEAST_CP_TOKENS, 1)
    for tp, cp, pp in product(
        _sizes(axes.tp, rank_count, family.heads.query),
        _sizes(axes.cp, rank_count, most_cp),
        _sizes(axes.pp, rank_count, family.depth),
    ):
        dp, spare_ranks = divmod(rank_count, tp * cp * pp)
        if not spare_ranks and axes.dp in (None, dp):
            layout = Layout(tp, pp, dp, axes.layers, pipeline, cp=cp)
            yield from (replace(layout, ep=ep) for ep in _expert_sizes(planner, layout, axes.expert_parallel))


def plans_of(planner: Planner, layouts: Iterable[Layout], memory: int | None = None) -> Iterator[Plan]:
    """The plans of those `layouts` that can be built. One without layers gets the automatic cut."""
    for layout in layouts:
        resized = planner.at(layout, memory)
        options = resized.options
        plan = None
        # The devices may not go together that way, or a part such as a vision tower may not split that far.
        with suppress(ValueError):
            require_compatible_devices(
                options.devices, layout, trainable=options.trainable, exact=planner.blueprint.exact
            )
            cut = layout if layout.layers else automatic_cut(resized, layout, memories_of(options))
            plan = resized.plan(cut)
        if plan:
            yield plan


def _sizes(given: int | None, total: int, most: int) -> list[int]:
    if given:
        return [given]
    return [size for size in range(1, min(total, most) + 1) if total % size == 0]


def _expert_sizes(planner: Planner, layout: Layout, given: int | bool | None) -> list[int]:
    if given is True:
        return [layout.tp]
    if given:
        return [given] if layout.ranks_per_stage % given == 0 else []
    if not planner.trains:
        return [1]
    # A group of whole replicas' tp ranks, in which every rank has an expert.
    most_replicas = min(planner.parts(0).expert_counts, default=0) // layout.tp
    replica_counts = _sizes(None, layout.replica_count, most_replicas)
    return sorted({1, *(layout.tp * count for count in replica_counts)})
