"""Setting up speculation on the rank that samples."""

from dataclasses import replace

from parallel.mesh import Layout, Mesh
from zoo.core.rank_options import RankOptions
from zoo.core.state import Slot
from zoo.definition.blueprint import Blueprint
from zoo.engine.limits import SchedulerLimits
from zoo.engine.runner import Runner
from zoo.engine.speculation.drafter import MOST_DRAFTS, Costs, Drafter
from zoo.engine.speculation.model import ModelDrafter
from zoo.engine.speculation.ngram import NgramDrafter
from zoo.engine.stage import Stage
from zoo.engine.state.storage import Storage
from zoo.kernels import choose_kernels

_CACHE_SHARE = 0.125  # of the model's cache, which a draft model has besides
_LEAST_CACHE_BYTES = 2**28
_KNEES = {"cpu": 8, "cuda": 128}
_MARGIN = 0.05
# With slots, a step that has drafts is not captured, and a wrong one is computed again.
_CHUNK_COSTS = {"cpu": 0.6, "cuda": 1.5}


def draft_stage(blueprint: Blueprint, options: RankOptions, main: Stage) -> Stage:
    """With no memory behind its weights."""
    mesh = Mesh.unconnected(Layout(), device=main.mesh.device)
    # Its own kernels, since a replay overwrites the result of their last.
    kernels = choose_kernels(options.kernels, mesh.device, dtype=blueprint.dtype)
    return Stage(blueprint.build(mesh, kernels), kernels, mesh, blueprint.dtype)


def new_drafter(
    runner: Runner, main: Blueprint, options: RankOptions, draft: tuple[Blueprint, Stage] | None
) -> Drafter:
    # Another row is likely to read other experts.
    extra = _MARGIN + (1 - main.weights_for_a_token / main.weight_count) / 3
    kind, has_slots = runner.device.type, runner.limits.snapshots is not None
    costs = Costs(_KNEES[kind], extra, _CHUNK_COSTS[kind] if has_slots else 0)
    if draft is None:
        return NgramDrafter(costs, runner.limits.seats)
    (blueprint, stage), takes_states = draft, options.draft == "mtp"
    share = blueprint.weights_for_a_token * main.layout.tp / main.weights_for_a_token
    storage = Storage(stage.network, blueprint.groups, blueprint.dtype, fp8=False)
    longest = min(options.max_length, blueprint.family.max_length)
    limits = _rules(runner, blueprint, storage, costs, longest)
    own = Runner(stage, storage, limits, longest, blueprint.family.vocabulary)
    if takes_states:
        for each in runner, own:
            each.keep_states(main.family.table_width)
    costs = replace(costs, extra=costs.extra + share)
    return ModelDrafter(costs, runner.limits.seats, own, longest, main.family.vocabulary, takes_states)


def _rules(
    main: Runner, blueprint: Blueprint, storage: Storage, costs: Costs, longest: int
) -> SchedulerLimits:
    held = main.limits.pages * main.storage.page_bytes + main.limits.slots * main.storage.slot_bytes
    budget, seats = max(int(_CACHE_SHARE * held), _LEAST_CACHE_BYTES), min(main.limits.seats, costs.knee)
    if storage.slot_bytes:
        seats = max(min(seats, budget // (4 * storage.slot_bytes)), 1)
    room = max(budget - (2 * seats + 1) * storage.slot_bytes, 0) // max(storage.page_bytes, 1)
    pages = min(room, seats * storage.groups.pages_for(longest, longest), storage.most_pages)
    has_slots = any(isinstance(state, Slot) for state in blueprint.states.values())
    chunk_tokens = max(main.limits.chunk_tokens, seats * (MOST_DRAFTS + 1))
    return SchedulerLimits(
        storage.groups, pages, chunk_tokens, seats, seats if has_slots else None, drafts=True
    )
