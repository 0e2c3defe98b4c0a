"""Chooses a layout for training: the fastest by estimate, among those that fit.

A large job has hundreds of layouts. They are screened by their fullest ranks under the cut that is fastest
where memory is no limit, and only the best few are planned in full, with the cut that a load would make.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from parallel.mesh import Layout
from zoo.planning.cut import automatic_cut
from zoo.planning.layouts import Axes, layouts_of, plans_of
from zoo.planning.plan import Plan, tp_spans_hosts
from zoo.planning.planner import Planner
from zoo.planning.recommend import Recommendation, no_fit_text

MOST_RANKS = 4096
_SHOWN = 5
_SPARE_SHARE = 0.1  # of the memory, for the allocator's fragments, uneven routing and the estimate's error
_NOTABLE_GAIN = 1.25  # a smaller one is within the error of the estimate of time


def recommend_for_training(
    planner: Planner, rank_count: int, axes: Axes, may_checkpoint: bool
) -> Recommendation:
    """With `may_checkpoint`, a step without checkpointing gets it where that is clearly better."""
    search = _Search(planner, rank_count, axes)
    plans = search.best_plans(planner)
    notes: list[str] = []
    if may_checkpoint and not planner.step.checkpointing:
        planner = planner.for_step(replace(planner.step, checkpointing=True))
        plans, notes = _with_or_without_checkpointing(plans, search.best_plans(planner))

    if not _first_fits(plans):
        reason = no_fit_text(axes) + (", even with activation checkpointing" if may_checkpoint else "")
        if remedies := _remedies(planner, search, rank_count, axes):
            reason += "; one would " + ", or ".join(remedies)
        return Recommendation(plans, None, reason)
    if _is_roomy(plans[0]):
        reason = f"it is the fastest by estimate that leaves every rank {_SPARE_SHARE:.0%} of its memory"
    else:
        reason = (
            f"it leaves the most room, though no layout leaves every rank {_SPARE_SHARE:.0%} of its memory"
        )
    return Recommendation(plans, plans[0], reason, notes)


class _Search:
    """The layouts of a number of ranks. Its methods take a planner, whose step and offload may vary."""

    def __init__(self, planner: Planner, rank_count: int, axes: Axes) -> None:
        self._layouts = list(layouts_of(planner, rank_count, axes))
        if not axes.tp:
            self._layouts = [at for at in self._layouts if not tp_spans_hosts(at, planner.gpus_per_host)]
        self._is_screened = planner.has_like_ranks and len(self._layouts) > _SHOWN
        self._fastest_cuts: dict[int, tuple[range, ...]] = {}  # by pp

    def best_plans(self, planner: Planner) -> list[Plan]:
        """The fastest of those with room to spare. If there are too few, then those with the most room."""
        plans = []
        for plan in plans_of(planner, self._screened(planner) if self._is_screened else self._layouts):
            plans.append(plan)
            if self._is_screened and (sum(map(_is_roomy, plans)) == _SHOWN or len(plans) == 2 * _SHOWN):
                break
        return sorted(plans, key=_merit)[:_SHOWN]

    def has_fit(self, planner: Planner) -> bool:
        if not self._is_screened:
            return any(plan.fits for plan in plans_of(planner, self._layouts))
        return any(_fullness(planner.at(cut), cut) < 1 for _, cut in self._with_fastest_cuts(planner))

    def _screened(self, planner: Planner) -> Iterator[Layout]:
        """The layouts in the order of `_merit`, as far as screening can tell it."""
        pairs = sorted(self._with_fastest_cuts(planner), key=lambda pair: planner.time(pair[1]).total)
        crowded = []
        tight_count = 0
        for layout, cut in pairs:
            fullness = _fullness(planner.at(cut), cut)
            if fullness <= 1 - _SPARE_SHARE:
                yield layout
            elif fullness < 1 and layout.pp > 1 and tight_count < _SHOWN:
                tight_count += 1
                yield layout  # the cut of a load may give its fullest stage more room
            else:
                crowded.append((fullness, layout))
        yield from (layout for _, layout in sorted(crowded, key=lambda pair: pair[0]))

    def _with_fastest_cuts(self, planner: Planner) -> list[tuple[Layout, Layout]]:
        """Each layout that can be built, and the same with its layers."""
        pairs = []
        for layout in self._layouts:
            if layout.pp not in self._fastest_cuts:
                self._fastest_cuts[layout.pp] = layout.layers or automatic_cut(planner, layout, []).layers
            with suppress(ValueError):  # a block may refuse the layout
                planner.parts(0).layers(layout, 0)
                planner.parts(0).ends(layout.tp, 0, True, layout.pp == 1)
                pairs.append((layout, layout.with_layers(self._fastest_cuts[layout.pp])))
        return pairs


def _fullness(planner: Planner, layout: Layout) -> float:
    """The share of its memory that the fullest rank takes. Of stages that are alike, that is the earliest."""
    kinds = planner.parts(0).kinds
    first_of_sort: dict[tuple, int] = {}
    for stage, rank in enumerate(layout.group("pp", 0)):
        stage_kinds = [kinds[layers.start : layers.stop] for layers in layout.stage_ranges(stage)]
        first_of_sort.setdefault((stage == layout.pp - 1, *stage_kinds), rank)
    return max(planner.rank(layout, rank).fullness for rank in first_of_sort.values())


def _merit(plan: Plan) -> tuple[bool, float]:
    """Lower is better."""
    assert plan.time is not None
    return (False, plan.time.total) if _is_roomy(plan) else (True, plan.fullness)


def _is_roomy(plan: Plan) -> bool:
    return plan.fullness <= 1 - _SPARE_SHARE


def _first_fits(plans: Sequence[Plan]) -> bool:
    return bool(plans) and plans[0].fits


def _with_or_without_checkpointing(
    plain: list[Plan], checkpointed: list[Plan]
) -> tuple[list[Plan], list[str]]:
    """Of the best plans for each kind of step, those to recommend, and what to say of the others."""
    if not _first_fits(checkpointed):
        return (plain if _first_fits(plain) else checkpointed), []
    advice = "so this plan has it: train with activation_checkpointing=True or --activation-checkpointing."
    if not _first_fits(plain):
        return checkpointed, [f"No layout fits without activation checkpointing, {advice}"]
    if not _is_roomy(checkpointed[0]):
        return plain, []
    if not _is_roomy(plain[0]):
        return checkpointed, [f"Every layout is tight without activation checkpointing, {advice}"]
    assert plain[0].time is not None and checkpointed[0].time is not None
    gain = plain[0].time.total / checkpointed[0].time.total
    if gain < _NOTABLE_GAIN:
        return plain, []
    return checkpointed, [
        f"Activation checkpointing lets a layout fit that is {gain:.1f} times as fast, {advice}"
    ]


def _remedies(planner: Planner, search: _Search, rank_count: int, axes: Axes) -> list[str]:
    """The cheapest change of flags that makes a layout fit, and the number of ranks that does."""
    remedies = []
    step = planner.step
    offload = planner.options.offload
    for more in [(), ("optimizer",), ("activations",), ("activations", "optimizer")]:
        names = tuple(sorted({*offload, *more}))
        if search.has_fit(planner.for_step(replace(step, checkpointing=True), names)):
            flags = [] if step.checkpointing or "activations" in names else ["--activation-checkpointing"]
            flags += [f"--offload {','.join(names)}"] if names != offload else []
            remedies += ["with " + " ".join(flags)] if flags else []
            break

    while planner.has_like_ranks and 2 * rank_count <= MOST_RANKS:
        rank_count *= 2
        larger = planner.at(Layout(dp=rank_count))
        if _Search(larger, rank_count, axes).has_fit(larger):
            remedies.append(f"on {rank_count} GPUs")
            break
    return remedies
