"""Sets up speculative decoding on the rank that samples. The *target* is the model that is drafted for."""

from dataclasses import replace
from typing import NamedTuple

from parallel.mesh import Layout, Mesh
from zoo.checkpoint.drafts import DraftModel
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.engine.limits import SchedulerLimits
from zoo.engine.runner import Runner
from zoo.engine.speculation.drafter import MAX_DRAFTS, DraftCosts, Drafter
from zoo.engine.speculation.model import ModelDrafter
from zoo.engine.speculation.ngram import NgramDrafter
from zoo.engine.stage import Stage
from zoo.engine.state.storage import Storage
from zoo.kernels import choose_kernels
from zoo.rank.budget import has_recurrent_state
from zoo.rank.loading import load_stage

# A draft model's cache comes on top of the target's. It has this share of that size, but at least the bytes.
DRAFT_CACHE_SHARE = 0.125
_LEAST_CACHE_BYTES = 2**28

# These make up the `DraftCosts`.
_KNEES = {"cpu": 8, "cuda": 128}
_LEAST_COST_PER_DRAFT = 0.05
# With recurrent state, a step that has drafts is not captured, and it is computed again after a wrong one.
_RECURRENT_COSTS_PER_STEP = {"cpu": 0.6, "cuda": 1.5}


class LoadedDraft(NamedTuple):
    blueprint: Blueprint
    stage: Stage


def load_draft_model(draft: DraftModel, options: RankOptions, target: Stage) -> LoadedDraft:
    """Load the whole draft model onto the device of the target's stage."""
    blueprint = draft.blueprint
    mesh = Mesh.unconnected(Layout(), device=target.mesh.device)
    # It needs kernels of its own, since a replay overwrites the result of those kernels' last replay.
    kernels = choose_kernels(options.kernels, mesh.device, dtype=blueprint.dtype)
    stage = Stage(blueprint.build(mesh, kernels), kernels, mesh, blueprint.dtype)
    load_stage(stage, blueprint, draft.source, replace(options, activations=None))
    draft.snapshot.check()
    return LoadedDraft(blueprint, stage)


def new_drafter(
    target_runner: Runner,
    target: Blueprint,
    options: RankOptions,
    draft: LoadedDraft | None,
    left_bytes: int | None,
) -> Drafter:
    """A drafter that runs `draft`, or without one a drafter that repeats n-grams.

    `left_bytes` is what the rank's `memory`, if it has one, leaves for the draft model's cache.
    """
    costs = _verification_costs(target_runner, target)
    slot_count = target_runner.limits.sequence_slots
    if draft is None:
        return NgramDrafter(costs, slot_count)

    blueprint = draft.blueprint
    network = draft.stage.network
    (all_layers,) = network.ranges
    storage = Storage(network, all_layers.layers, blueprint.groups, blueprint.dtype, fp8=False)
    max_length = min(options.max_length, blueprint.family.max_length)
    cache_bytes = max(int(DRAFT_CACHE_SHARE * target_runner.cache_bytes), _LEAST_CACHE_BYTES)
    if left_bytes is not None:
        cache_bytes = min(cache_bytes, left_bytes)
    limits = _draft_limits(
        target_runner, blueprint, storage, cache_bytes, max_length, max_sequences=costs.knee
    )
    runner = Runner(draft.stage, all_layers, storage, limits, max_length, blueprint.family.vocabulary)
    takes_target_states = options.draft == "mtp"
    if takes_target_states:
        target_runner.keep_final_states(target.family.table_width)
        runner.keep_final_states(target.family.table_width)

    # One rank reads all of the draft model's weights, while the target's are split over its tp ranks.
    drafting_cost = blueprint.weights_for_a_token * target.layout.tp / target.weights_for_a_token
    return ModelDrafter(
        costs=replace(costs, per_draft=costs.per_draft + drafting_cost),
        slot_count=slot_count,
        runner=runner,
        max_length=max_length,
        target_vocab_size=target.family.vocabulary,
        takes_target_states=takes_target_states,
    )


def _verification_costs(target_runner: Runner, target: Blueprint) -> DraftCosts:
    """What it costs the target to compute drafts, wherever they come from."""
    device_type = target_runner.device.type
    # In a mixture of experts, another row is likely to read weights that the other rows leave unread.
    unread_share = 1 - target.weights_for_a_token / target.weight_count
    return DraftCosts(
        knee=_KNEES[device_type],
        per_draft=_LEAST_COST_PER_DRAFT + unread_share / 3,
        per_step=_RECURRENT_COSTS_PER_STEP[device_type] if target_runner.limits.has_recurrent_state else 0,
    )


def _draft_limits(
    target_runner: Runner,
    blueprint: Blueprint,
    storage: Storage,
    cache_bytes: int,
    max_length: int,
    max_sequences: int,
) -> SchedulerLimits:
    sequence_slots = min(target_runner.limits.sequence_slots, max_sequences)
    if storage.state_slot_bytes:
        # Each sequence has a state slot and a backup of it, and these take at most half of the cache.
        sequence_slots = max(min(sequence_slots, cache_bytes // (4 * storage.state_slot_bytes)), 1)

    state_bytes = (2 * sequence_slots + 1) * storage.state_slot_bytes  # with the slot for padding
    fitting_pages = max(cache_bytes - state_bytes, 0) // max(storage.page_bytes, 1)
    useful_pages = sequence_slots * storage.groups.pages_for(max_length, max_length)
    return SchedulerLimits(
        groups=storage.groups,
        pages=min(fitting_pages, useful_pages, storage.max_pages),
        chunk_tokens=max(target_runner.limits.chunk_tokens, sequence_slots * (MAX_DRAFTS + 1)),
        sequence_slots=sequence_slots,
        snapshots=sequence_slots if has_recurrent_state(blueprint) else None,
        has_drafts=True,
    )
