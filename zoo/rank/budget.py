"""How many sequences, pages and snapshots a model's engine has room for."""

import math
import os
from typing import NamedTuple

import torch

from parallel.communicator import Refusal
from parallel.mesh import Mesh
from parallel.resources import available_memory
from parallel.transport.cuda import gpu_identity
from zoo.core.batch import PAGE
from zoo.core.groups import PageGroups
from zoo.core.rank_options import RankOptions
from zoo.core.state import Slot
from zoo.definition.blueprint import Blueprint
from zoo.engine.limits import SchedulerLimits
from zoo.engine.state.storage import Cache
from zoo.planning.memory import CACHE_SHARE
from zoo.planning.plan import size_text

# A CPU's cache has this size by default, unless one sequence of the longest length needs more.
_CPU_CACHE_BYTES = 2**31
# With spare state slots, a sequence gets its own, one for a snapshot of its prompt, and one for its output.
_STATE_SLOTS_PER_SEQUENCE = 3
# If working memory would leave too little for one sequence, the cache takes up to this share of a GPU's room.
_FALLBACK_SHARE = 1 / 8


class MemoryReservation(NamedTuple):
    """The bytes that models will take of a GPU, beyond what they have now."""

    lasting: int = 0  # gradients, optimizer state, other copies of weights, and a draft model's cache
    working: int = 0  # what a call needs only while it runs


class _RankMemory(NamedTuple):
    gpu: object  # equal for ranks that share one
    free_bytes: int
    reservation: MemoryReservation


def agree_on_limits(
    blueprint: Blueprint, options: RankOptions, mesh: Mesh, cache: Cache, reservation: MemoryReservation
) -> SchedulerLimits:
    """The limits that the rank with the least room can hold. Every rank must call this at once."""
    groups = cache.groups
    chunk_tokens = _chunk_tokens(options, groups)
    longest_sequence_pages = groups.pages_for(options.max_length, chunk_tokens)
    least_bytes = longest_sequence_pages * cache.page_bytes + 2 * cache.state_slot_bytes
    if options.cache_bytes:
        cache_bytes = options.cache_bytes
    elif options.on_gpu:
        cache_bytes = _gpu_cache_bytes(mesh, reservation, least_bytes)
    else:
        cache_bytes = _cpu_cache_bytes(mesh, least_bytes)

    sequence_slots, spare_slots = _agree_on_slots(options, mesh, cache, cache_bytes)
    pages = cache.max_pages
    if cache.page_bytes:
        state_slots = sequence_slots + spare_slots + 1  # with one for a captured step's padding
        bytes_for_pages = max(cache_bytes - state_slots * cache.state_slot_bytes, 0)
        pages = min(pages, bytes_for_pages // cache.page_bytes)
        # By default the cache is no larger than all sequences could fill. Images have no such bound.
        if not options.cache_bytes and not groups.image_groups:
            pages = min(pages, sequence_slots * longest_sequence_pages)

    length_dependent = [rotary for rotary in blueprint.rotaries if rotary.stable_length]
    return SchedulerLimits(
        groups=groups,
        pages=min(mesh.world.all_gather_objects(pages)),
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


def has_recurrent_state(blueprint: Blueprint) -> bool:
    """Whether any stage of the model has, even if this rank's has none."""
    return any(isinstance(state, Slot) for state in blueprint.states.values())


def pages_that_fit_now(
    limits: SchedulerLimits, max_length: int, mesh: Mesh, cache: Cache, reservation: MemoryReservation
) -> int:
    """The pages that every rank's GPU has room for. Every rank must call this at once.

    That may be less than `limits.pages`, since other models may have taken memory since the load.
    """
    # Requests were checked against `limits`, and none may become impossible.
    least_pages = limits.pages
    if not limits.groups.image_groups:  # otherwise a request's images may need any number of pages
        least_pages = min(least_pages, limits.groups.pages_for(max_length, max_length))

    state_bytes = limits.state_slots * cache.state_slot_bytes
    bytes_for_pages = _gpu_cache_bytes(mesh, reservation, least_bytes=0) - state_bytes
    fitting_pages = bytes_for_pages // max(cache.page_bytes, 1)
    pages = min(limits.pages, max(fitting_pages, least_pages))

    needed_bytes = least_pages * cache.page_bytes + state_bytes
    free_bytes, _ = torch.cuda.mem_get_info(mesh.device)
    by_rank = mesh.world.all_gather_objects((pages, needed_bytes, free_bytes))
    for rank, (_, needed, free) in enumerate(by_rank):
        if needed > free:
            problem = f"rank {rank}'s cache needs {size_text(needed)}; its GPU has {size_text(free)} left"
            advice = "call release_cache() on another model, or load with cache_bytes or a lower max_length"
            raise Refusal(ValueError(f"{problem}; {advice}"))
    return min(rank_pages for rank_pages, _, _ in by_rank)


def _chunk_tokens(options: RankOptions, groups: PageGroups) -> int:
    windows = [window for window in groups.windows if window]
    if options.chunk_tokens or not windows:
        return options.step_tokens
    # A chunk that is longer than every window would hold more pages than the windows save.
    return min(options.step_tokens, max(PAGE, *windows))


def _agree_on_slots(options: RankOptions, mesh: Mesh, cache: Cache, cache_bytes: int) -> tuple[int, int]:
    """The number of sequence slots, and the number of spare state slots."""
    needs_spares = options.prefix_cache or options.draft
    state_slots = options.sequence_slots * (_STATE_SLOTS_PER_SEQUENCE if needs_spares else 1)
    if cache.state_slot_bytes:
        # State slots leave half of the cache to any pages, and one of them goes to a captured step's padding.
        state_bytes = cache_bytes // 2 if cache.page_bytes else cache_bytes
        state_slots = min(state_slots, max(state_bytes // cache.state_slot_bytes - 1, 1))
    state_slots = min(mesh.world.all_gather_objects(state_slots))

    # If state slots are scarce, a third of them stay spare.
    least_spares = state_slots // 3 if needs_spares else 0
    sequence_slots = min(options.sequence_slots, state_slots - least_spares)
    return sequence_slots, state_slots - sequence_slots


def _gpu_cache_bytes(mesh: Mesh, reservation: MemoryReservation, least_bytes: int) -> int:
    """An equal part of what is left on this rank's GPU, for each rank that uses it."""
    torch.cuda.empty_cache()
    mesh.world.all_gather_objects(None)  # a barrier, so that all ranks have given back what they can
    gpu = gpu_identity(mesh.device)
    free_bytes, _ = torch.cuda.mem_get_info(mesh.device)
    ranks = mesh.world.all_gather_objects(_RankMemory(gpu, free_bytes, reservation))
    sharing = [rank for rank in ranks if rank.gpu == gpu]

    room = min(rank.free_bytes for rank in sharing) - sum(rank.reservation.lasting for rank in sharing)
    room_while_working = room - sum(rank.reservation.working for rank in sharing)
    usual_bytes = room_while_working * CACHE_SHARE / len(sharing)
    # The working memory is that of the default sizes. Calls can lower those, so the cache may take some.
    fallback_bytes = min(least_bytes, room * _FALLBACK_SHARE / len(sharing))
    return int(max(usual_bytes, fallback_bytes, 0))


def _cpu_cache_bytes(mesh: Mesh, least_bytes: int) -> int:
    """The ranks on one host together take at most half of its available memory."""
    ranks_on_host = int(os.environ.get("LOCAL_WORLD_SIZE", mesh.world.size))
    return min(max(_CPU_CACHE_BYTES, least_bytes), available_memory() // (2 * ranks_on_host))
