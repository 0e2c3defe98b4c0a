"""`zoo.plan`."""

from parallel.mesh import Layout
from zoo.api.preparation import (
    check_options,
    choose_layout,
    make_blueprint,
    make_rank_options,
    open_checkpoint,
)
from zoo.checkpoint.drafts import draft_blueprint
from zoo.core.defaults import usual_defaults
from zoo.core.load_options import LoadOptions, takes_load_options
from zoo.planning.plan import Plan
from zoo.planning.planner import Planner


@takes_load_options
def plan(options: LoadOptions) -> Plan:
    """What `zoo.load` would put on each rank. It reads no weights, and `device` need not be present."""
    layout = choose_layout(options)
    with usual_defaults():
        return make_planner(options, layout).plan(layout)


def make_planner(options: LoadOptions, layout: Layout) -> Planner:
    """A planner for the model of `options`. Refuses a `layout` at which the model cannot be built."""
    check_options(options)
    checkpoint = open_checkpoint(options, config_only=True)
    blueprint = make_blueprint(options, checkpoint, layout)
    draft = draft_blueprint(options.draft, checkpoint, blueprint)
    return Planner(blueprint, make_rank_options(options, blueprint), draft)
