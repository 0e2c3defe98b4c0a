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
from zoo.core.rank_options import RankOptions
from zoo.core.state import Slot
from zoo.definition.blueprint import Blueprint
from zoo.engine.limits import SchedulerLimits
from zoo.engine.state.storage import Storage
from zoo.planning.memory import CACHE_SHARE
from zoo.planning.recommend import size_text

_CPU_CACHE_BYTES = 2**31  # by default, unless one sequence of the longest length needs more
_SLOTS_FOR_A_SEAT = 3  # its own, a snapshot of its prompt, and one of its output
_LEAST_SHARE = 1 / 8  # of a GPU's room, if the working memory would leave the cache less


class MemoryReservation(NamedTuple):
    """The bytes that models will take of a GPU, beyond what they have now."""

    certain: int = 0  # gradients, optimizer state, and other copies of weights
    working: int = 0


def agree_on_limits(
    blueprint: Blueprint, options: RankOptions, mesh: Mesh, storage: Storage, claims: MemoryReservation
) -> SchedulerLimits:
    """Every rank must ask at once. All get what the rank with the least room can hold."""
    groups = storage.groups
    windows = [max(window, PAGE) for window in groups.windows if window]
    # A chunk longer than every window would hold more pages than the windows save.
    chunk_tokens = options.step_tokens
    if windows and not options.chunk_tokens:
        chunk_tokens = min(chunk_tokens, max(windows))
    seats = options.sequence_slots
    has_spares = options.prefix_cache or options.draft
    slots_for_a_seat = _SLOTS_FOR_A_SEAT if has_spares else 1
    longest = groups.pages_for(options.max_length, chunk_tokens) * storage.page_bytes
    least = longest + 2 * storage.slot_bytes
    budget = options.cache_bytes or (
        _gpu_room(mesh, claims, least) if options.on_gpu else _cpu_room(mesh, least)
    )
    slots = seats * slots_for_a_seat
    if storage.slot_bytes:
        # Slots take at most half, and one of them is a captured step's padding.
        share = budget // 2 if storage.page_bytes else budget
        slots = min(slots, max(share // storage.slot_bytes - 1, 1))
    slots = min(mesh.world.all_gather_objects(slots))
    seats = min(seats, max(slots - slots // 3, 1) if has_spares else slots)
    pages = storage.most_pages
    if storage.page_bytes:
        pages = min(pages, max(budget - (slots + 1) * storage.slot_bytes, 0) // storage.page_bytes)
        if not options.cache_bytes and not groups.image_groups:
            pages = min(pages, seats * longest // storage.page_bytes)
    changing = [rotary for rotary in blueprint.rotaries if rotary.stable_length]
    has_slots = any(isinstance(state, Slot) for state in blueprint.states.values())
    return SchedulerLimits(
        groups,
        min(mesh.world.all_gather_objects(pages)),
        chunk_tokens,
        seats,
        slots - seats if has_slots else None,
        stages=mesh.pp.size,
        prefix_cache=options.prefix_cache,
        stable_length=min((rotary.stable_length or 0 for rotary in changing), default=math.inf),
        recomputes=any(rotary.recomputes for rotary in changing),
        # A CPU computes on the thread that plans, and a pipeline has other steps to run meanwhile.
        lookahead=options.on_gpu and mesh.pp.size == 1 and not options.draft,
        drafts=bool(options.draft),
    )


def pages_that_fit_now(
    limits: SchedulerLimits, max_length: int, mesh: Mesh, storage: Storage, claims: MemoryReservation
) -> int:
    """Up to `limits.pages`, since other models may have taken memory. Every rank must ask at once."""
    page, slots = max(storage.page_bytes, 1), limits.slots * storage.slot_bytes
    # Requests were checked against `limits`, and none may become impossible. Images have no such bound.
    least = min(limits.pages, limits.groups.pages_for(max_length, max_length))
    least = limits.pages if limits.groups.image_groups else least
    pages = min(limits.pages, max((_gpu_room(mesh, claims, 0) - slots) // page, least))
    needed, free = least * storage.page_bytes + slots, torch.cuda.mem_get_info(mesh.device)[0]
    found = mesh.world.all_gather_objects((pages, needed, free))
    for rank, (_, needed, free) in enumerate(found):
        if needed > free:
            problem = f"rank {rank}'s cache needs {size_text(needed)}; its GPU has {size_text(free)} left"
            advice = "call release_cache() on another model, or load with cache_bytes or a lower max_length"
            raise Refusal(ValueError(f"{problem}; {advice}"))
    return min(pages for pages, _, _ in found)


def _gpu_room(mesh: Mesh, claims: MemoryReservation, least: int) -> int:
    """An equal part of what is left on this GPU for each rank that uses it."""
    torch.cuda.empty_cache()
    mesh.world.all_gather_objects(None)  # so that all have given back what they can
    gpu = gpu_identity(mesh.device)
    ranks = mesh.world.all_gather_objects((gpu, torch.cuda.mem_get_info(mesh.device)[0], claims))
    sharing = [(free, theirs) for identity, free, theirs in ranks if identity == gpu]
    room = min(free for free, _ in sharing) - sum(theirs.certain for _, theirs in sharing)
    spare = room - sum(theirs.working for _, theirs in sharing)
    # The working memory is that of the default sizes, which calls can lower.
    return int(max(spare * CACHE_SHARE / len(sharing), min(least, room * _LEAST_SHARE / len(sharing)), 0))


def _cpu_room(mesh: Mesh, least: int) -> int:
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", mesh.world.size))
    return min(max(_CPU_CACHE_BYTES, least), available_memory() // (2 * neighbours))
