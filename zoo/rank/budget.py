"""How many sequences, pages and snapshots a model's engine has room for."""

import math
from collections.abc import Sequence

from parallel.mesh import Mesh
from zoo.core.batch import PAGE
from zoo.core.groups import PageGroups
from zoo.core.rank_options import RankOptions
from zoo.core.state import Slot
from zoo.definition.blueprint import Blueprint
from zoo.engine.limits import SchedulerLimits
from zoo.engine.state.storage import Cache
from zoo.planning.plan import size_text
from zoo.rank.cache_memory import Allowance, MemoryReservation, own_allowance, shared_memory

# With spare state slots, a sequence gets its own, one for a snapshot of its prompt, and one for its output.
_STATE_SLOTS_PER_SEQUENCE = 3


def agree_on_limits(
    blueprint: Blueprint,
    options: RankOptions,
    mesh: Mesh,
    cache: Cache,
    reservation: MemoryReservation,
    left_bytes: int | None,
) -> SchedulerLimits:
    """The limits that every rank of this replica has room for. Every rank must call this at once.

    `reservation` is for this rank's GPU, and `left_bytes` is what its `memory` leaves for the cache.
    """
    groups = cache.groups
    chunk_tokens = _chunk_tokens(options, groups)
    least_bytes = least_cache_bytes(options, cache)
    allowances = []
    if own := own_allowance(options, cache, least_bytes, left_bytes):
        allowances.append(own)
    if shared := shared_memory(options, mesh, cache, reservation, least_bytes):
        allowances.append(shared.allowance)

    sequence_slots, spare_slots = _agree_on_slots(options, mesh, cache, allowances)
    pages = cache.max_pages
    if cache.page_bytes:
        state_slots = sequence_slots + spare_slots + 1  # with one for a captured step's padding
        pages = min(pages, *(allowance.pages_beside(state_slots) for allowance in allowances))
        # By default the cache is no larger than all sequences could fill. Images have no such bound.
        if not options.cache_bytes and not groups.image_groups:
            pages = min(pages, sequence_slots * groups.pages_for(options.max_length, chunk_tokens))

    length_dependent = [rotary for rotary in blueprint.rotaries if rotary.stable_length]
    return SchedulerLimits(
        groups=groups,
        pages=min(mesh.replica.all_gather_objects(pages)),
        chunk_tokens=chunk_tokens,
        sequence_slots=sequence_slots,
        snapshots=spare_slots if has_recurrent_state(blueprint) else None,
        stages=mesh.pp.size,
        prefix_cache=options.prefix_cache,
        stable_length=min((rotary.stable_length or 0 for rotary in length_dependent), default=math.inf),
        recomputes=any(rotary.recomputes for rotary in length_dependent),
        # Lookahead gains nothing on a CPU, which computes on the thread that plans, or in a pipeline, which
        # has other steps to run meanwhile.
        lookahead=options.on_gpu and mesh.pp.size == 1 and not options.draft,
        has_drafts=bool(options.draft),
    )


def least_cache_bytes(options: RankOptions, cache: Cache) -> int:
    """What this rank's cache takes for one sequence of the longest length."""
    pages = cache.groups.pages_for(options.max_length, _chunk_tokens(options, cache.groups))
    return pages * cache.page_bytes + 2 * cache.state_slot_bytes


def has_recurrent_state(blueprint: Blueprint) -> bool:
    """Whether any stage of the model has, even if this rank's has none."""
    return any(isinstance(state, Slot) for state in blueprint.states.values())


def pages_that_fit_now(
    limits: SchedulerLimits, options: RankOptions, mesh: Mesh, cache: Cache, reservation: MemoryReservation
) -> int:
    """The pages that every GPU of this replica has room for. Every rank must call this at once.

    That may be less than `limits.pages`, since other models may have taken memory since the load.
    """
    # Requests were checked against `limits`, and none may become impossible.
    least_pages = limits.pages
    if not limits.groups.image_groups:  # otherwise a request's images may need any number of pages
        least_pages = min(least_pages, limits.groups.pages_for(options.max_length, options.max_length))

    pages = limits.pages
    shared = shared_memory(options, mesh, cache, reservation, least_bytes=0)
    with mesh.world.together():
        if shared and options.on_gpu:
            allowance = shared.allowance
            needed = least_pages * allowance.page_bytes + limits.state_slots * allowance.state_slot_bytes
            if needed > shared.free_bytes:
                raise ValueError(
                    f"the cache needs {size_text(needed)} on the GPU of rank {mesh.world.rank}, which has "
                    f"{size_text(shared.free_bytes)} left; call release_cache() on another model, or load "
                    "with cache_bytes or a lower max_length"
                )
            if cache.page_bytes:
                pages = min(pages, max(allowance.pages_beside(limits.state_slots), least_pages))
    return min(mesh.replica.all_gather_objects(pages))


def _chunk_tokens(options: RankOptions, groups: PageGroups) -> int:
    windows = [window for window in groups.windows if window]
    if options.chunk_tokens or not windows:
        return options.step_tokens
    # A chunk that is longer than every window would hold more pages than the windows save.
    return min(options.step_tokens, max(PAGE, *windows))


def _agree_on_slots(
    options: RankOptions, mesh: Mesh, cache: Cache, allowances: Sequence[Allowance]
) -> tuple[int, int]:
    """The number of sequence slots, and the number of spare state slots."""
    needs_spares = options.prefix_cache or options.draft
    state_slots = options.sequence_slots * (_STATE_SLOTS_PER_SEQUENCE if needs_spares else 1)
    for allowance in allowances if cache.state_slot_bytes else ():
        # State slots leave half of the cache to any pages, and one of them goes to a captured step's padding.
        state_bytes = allowance.size // 2 if allowance.page_bytes else allowance.size
        state_slots = min(state_slots, max(state_bytes // allowance.state_slot_bytes - 1, 1))
    state_slots = min(mesh.world.all_gather_objects(state_slots))

    # If state slots are scarce, a third of them stay spare.
    least_spares = state_slots // 3 if needs_spares else 0
    sequence_slots = min(options.sequence_slots, state_slots - least_spares)
    return sequence_slots, state_slots - sequence_slots
