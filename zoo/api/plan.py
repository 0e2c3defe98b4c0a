"""`zoo.plan`."""

from parallel.mesh import Layout
from zoo.api.preparation import (
    check_options,
    choose_layout,
    make_blueprint,
    make_rank_options,
    open_checkpoint,
)
from zoo.api.rank_lists import is_listed, is_measured
from zoo.checkpoint.drafts import draft_blueprint
from zoo.core.defaults import usual_defaults
from zoo.core.load_options import LoadOptions, takes_load_options
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.planning.fit import fitting_cut
from zoo.planning.memories import memories_of
from zoo.planning.plan import Plan
from zoo.planning.planner import Planner


@takes_load_options
def plan(options: LoadOptions) -> Plan:
    """What `zoo.load` would put on each rank. It reads no weights, and `device` need not be present.

    It asks no machine for its memory, so only a given `memory` bears on the cut.
    """
    layout = choose_layout(options)
    with usual_defaults():
        planner = make_planner(options, layout)
        memories = memories_of(planner.options)
        return planner.plan(fitting_cut(planner, memories, is_listed(options.layers)))


def plan_of(blueprint: Blueprint, rank_options: RankOptions, draft: Blueprint | None) -> Plan:
    """The plan of a loaded model, with the cut that it has."""
    with usual_defaults():
        return Planner(blueprint, rank_options, draft).plan(blueprint.layout)


def make_planner(options: LoadOptions, layout: Layout) -> Planner:
    """A planner for the model of `options`. Refuses a `layout` at which the model cannot be built."""
    check_options(options)
    if is_measured(options.layers):
        raise ValueError(
            "layers='measured' times the ranks of a load, and a plan has none; "
            "load the model with it, and read model.plan"
        )
    checkpoint = open_checkpoint(options, config_only=True)
    blueprint = make_blueprint(options, checkpoint, layout)
    draft = draft_blueprint(options.draft, checkpoint, blueprint)
    return Planner(blueprint, make_rank_options(options, blueprint), draft)
