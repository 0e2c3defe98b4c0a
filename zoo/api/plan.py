"""`zoo.plan`."""

from dataclasses import dataclass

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
from zoo.core.checks import whole_number
from zoo.core.defaults import usual_defaults
from zoo.core.load_options import LoadOptions, takes_fields_of
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.planning.fit import fitting_cut
from zoo.planning.memories import memories_of
from zoo.planning.plan import Plan
from zoo.planning.planner import HOST_GPUS, Planner
from zoo.planning.step import Step


@dataclass(frozen=True, kw_only=True)
class PlanOptions(LoadOptions):
    """The options of a load, and what a plan alone is told: the training step, and the size of a host."""

    microbatch_tokens: int | None = None
    activation_checkpointing: bool = False
    batch_tokens: int | None = None
    gpus_per_host: int = HOST_GPUS


@takes_fields_of(PlanOptions)
def plan(options: PlanOptions) -> Plan:
    """What `zoo.load` would put on each rank. It reads no weights, and `device` need not be present.

    It asks no machine for its memory, so only a given `memory` bears on the cut. See docs/planning.md.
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


def make_planner(options: PlanOptions, layout: Layout) -> Planner:
    """A planner for the model of `options`. Refuses a `layout` at which the model cannot be built."""
    check_options(options)
    if is_measured(options.layers):
        raise ValueError(
            "layers='measured' times the ranks of a load, and a plan has none; "
            "load the model with it, and read model.plan"
        )
    step = _step(options)
    gpus_per_host = whole_number("gpus_per_host", options.gpus_per_host)
    checkpoint = open_checkpoint(options, config_only=True)
    blueprint = make_blueprint(options, checkpoint, layout)
    draft = draft_blueprint(options.draft, checkpoint, blueprint)
    return Planner(blueprint, make_rank_options(options, blueprint), draft, gpus_per_host).for_step(step)


def _step(options: PlanOptions) -> Step:
    sizes = {"microbatch_tokens": options.microbatch_tokens, "batch_tokens": options.batch_tokens}
    given = {name: whole_number(name, size) for name, size in sizes.items() if size is not None}
    names = [*given, *(["activation_checkpointing"] if options.activation_checkpointing else [])]
    if names and not options.trainable and options.lora is None:
        raise ValueError(f"{names[0]} is for training; pass trainable=True or lora= too")
    step = Step(checkpointing=bool(options.activation_checkpointing), **given)
    if step.batch_tokens and step.batch_tokens < step.microbatch_tokens:
        raise ValueError(
            f"batch_tokens={step.batch_tokens} is less than microbatch_tokens={step.microbatch_tokens}, "
            "but it counts the tokens of all micro-batches of a step"
        )
    return step
