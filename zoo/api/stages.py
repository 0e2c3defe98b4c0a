"""Settles which layers each stage of a load holds."""

from collections.abc import Callable
from itertools import accumulate, pairwise

from parallel.launch import Ranks
from zoo.api.preparation import optional_count
from zoo.core.load_options import LoadOptions
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.planning.fit import require_fit


def with_stages(
    blueprint: Blueprint,
    options: LoadOptions,
    rank_options: RankOptions,
    draft: Blueprint | None,
    get_ranks: Callable[[], Ranks],
) -> Blueprint:
    """The blueprint with the cut that will be loaded. Refuses one that does not fit the ranks' memory.

    `get_ranks` starts the ranks if they are not running yet.
    """
    if options.layers is not None:
        starts = [0, *accumulate(options.layers)]
        blueprint = blueprint.with_ranges([range(start, stop) for start, stop in pairwise(starts)])
    require_fit(blueprint, rank_options, optional_count("memory", options.memory), draft)
    return blueprint
