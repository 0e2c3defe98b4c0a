"""Settles which layers each stage of a load holds."""

from collections.abc import Callable

from parallel.launch import Ranks
from parallel.layer_cut import ranges_of
from zoo.api.rank_lists import is_listed, is_measured
from zoo.core.load_options import LoadOptions
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.planning.fit import fitting_cut
from zoo.planning.memories import local_hardware, memories_of
from zoo.planning.planner import Planner
from zoo.rank.cutting.choice import ModelToCut, choose_cut


def with_stages(
    blueprint: Blueprint,
    options: LoadOptions,
    rank_options: RankOptions,
    draft: Blueprint | None,
    get_ranks: Callable[[], Ranks],
    is_launched: bool,
) -> Blueprint:
    """The blueprint with the cut that will be loaded. Refuses one that does not fit the ranks' memory.

    `get_ranks` starts the ranks if they are not running yet.
    """
    layout = blueprint.layout
    needs_timing = is_measured(options.layers) and layout.pp > 1
    # Launched ranks may be on other hosts, so only they know what memory they have.
    if not is_launched:
        memories = memories_of(rank_options, local_hardware(rank_options.devices))
        layout = fitting_cut(Planner(blueprint, rank_options, draft), memories, is_listed(options.layers))
        if not needs_timing:
            return blueprint.with_ranges(layout.layers)

    model = ModelToCut(blueprint, rank_options, draft, is_listed(options.layers), needs_timing)
    return blueprint.with_ranges(ranges_of(get_ranks().call(choose_cut, model)))
