"""The memory that a rank's cache may take: what the user gave, or else what its device has left."""

from typing import NamedTuple

import torch

from parallel.mesh import Mesh
from parallel.resources import available_memory
from parallel.transport.cuda import gpu_identity
from zoo.core.rank_options import RankOptions
from zoo.engine.state.storage import Cache
from zoo.planning.memory import CACHE_SHARE

# A CPU's cache has this size by default, unless one sequence of the longest length needs more.
_CPU_CACHE_BYTES = 2**31
# If working memory would leave too little for one sequence, the cache takes up to this share of a GPU's room.
_FALLBACK_SHARE = 1 / 8


class MemoryReservation(NamedTuple):
    """The bytes that models will take of a memory, besides the cache that is being sized."""

    lasting: int = 0  # such as gradients, optimizer state, other copies of weights, and a draft model's cache
    working: int = 0  # what a call needs only while it runs


class Allowance(NamedTuple):
    """A bound on the cache of one rank, or on those of several ranks together.

    A replica's ranks all have the same pages and state slots. So ranks that share a memory count as one rank
    with all of their layers, and each gets as large a part as its layers need.
    """

    size: int
    page_bytes: int
    state_slot_bytes: int

    def pages_beside(self, state_slots: int) -> int:
        return max(self.size - state_slots * self.state_slot_bytes, 0) // self.page_bytes


class SharedMemory(NamedTuple):
    """A GPU or a host, and what the ranks on it that have no `cache_bytes` want of it."""

    free_bytes: int
    allowance: Allowance


class _Claim(NamedTuple):
    """What one rank tells the others about its cache."""

    memory: str | int  # a GPU's identity or a host's number, which is equal for ranks that share it
    free_bytes: int
    reservation: MemoryReservation
    given_bytes: int | None
    least_bytes: int
    page_bytes: int
    state_slot_bytes: int


def own_allowance(
    options: RankOptions, cache: Cache, least_bytes: int, left_bytes: int | None
) -> Allowance | None:
    """The bound on this rank's cache alone, if it has one. `left_bytes` is what its `memory` leaves."""
    sizes = [] if left_bytes is None else [left_bytes]
    if options.cache_bytes:
        sizes = [options.cache_bytes]
    elif not options.on_gpu:
        sizes.append(max(_CPU_CACHE_BYTES, least_bytes))
    return Allowance(min(sizes), cache.page_bytes, cache.state_slot_bytes) if sizes else None


def shared_memory(
    options: RankOptions, mesh: Mesh, cache: Cache, reservation: MemoryReservation, least_bytes: int
) -> SharedMemory | None:
    """This rank's GPU or host, unless the rank has `cache_bytes`. Every rank must call this at once.

    `least_bytes` is what this rank's cache takes for one sequence of the longest length.
    """
    if all(options.cache_sizes):
        return None
    if options.on_gpu:
        torch.cuda.empty_cache()
    if options.any_on_gpu:
        mesh.world.all_gather_objects(None)  # a barrier, so that all ranks have given back what they can
    local = _Claim(
        memory=gpu_identity(mesh.device) if options.on_gpu else mesh.hosts[mesh.world.rank],
        free_bytes=torch.cuda.mem_get_info(mesh.device)[0] if options.on_gpu else available_memory(),
        reservation=reservation,
        given_bytes=options.cache_bytes,
        least_bytes=least_bytes,
        page_bytes=cache.page_bytes,
        state_slot_bytes=cache.state_slot_bytes,
    )
    claims = [claim for claim in mesh.world.all_gather_objects(local) if claim.memory == local.memory]
    if options.cache_bytes:
        return None

    free_bytes = min(claim.free_bytes for claim in claims)
    given_bytes = sum(claim.given_bytes or 0 for claim in claims)
    unsized = [claim for claim in claims if not claim.given_bytes]
    if options.on_gpu:
        lasting = given_bytes + sum(claim.reservation.lasting for claim in claims)
        working = sum(claim.reservation.working for claim in claims)
        least_together = sum(claim.least_bytes for claim in unsized)
        size = left_for_cache(
            free_bytes, MemoryReservation(lasting, working), least_together, _FALLBACK_SHARE
        )
    else:
        size = max(free_bytes - given_bytes, 0) // 2  # the host runs other programs too
    page_bytes = sum(claim.page_bytes for claim in unsized)
    state_slot_bytes = sum(claim.state_slot_bytes for claim in unsized)
    return SharedMemory(free_bytes, Allowance(size, page_bytes, state_slot_bytes))


def left_for_cache(
    memory_bytes: int, reservation: MemoryReservation, least_bytes: int, tight_share: float
) -> int:
    """What a cache that should have `least_bytes` may take of `memory_bytes`.

    If working memory would leave less than that, the cache may take `tight_share` of the room anyway.
    """
    room = memory_bytes - reservation.lasting
    room_while_working = room - reservation.working
    # The working memory is that of the default sizes. Calls can lower those, so the cache may take some.
    fallback_bytes = min(least_bytes, max(room_while_working, room * tight_share))
    return int(max(room_while_working * CACHE_SHARE, fallback_bytes, 0))
