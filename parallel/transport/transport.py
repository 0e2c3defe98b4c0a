"""Joins a set of ranks, and chooses what carries the bytes between each two of them."""

import itertools
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from parallel.communicator import Communicator
from parallel.mesh import Layout, Mesh
from parallel.resources import quota_cores
from parallel.transport.cuda import NcclCommunicator, StagedCommunicator, gpu_identity
from parallel.transport.groups import LazyGroup, run_bounded
from parallel.transport.host import STREAMS, GroupCommunicator, SharedCommunicator
from parallel.transport.links import GlooLink, Link, RingLink
from parallel.transport.segment import Segment, host_identity, library
from parallel.transport.stall import StallDetector

Exchange = Callable[[Any], list[Any]]


@dataclass(frozen=True)
class Peer:
    host: str
    pid: int
    cores: frozenset[int]
    has_library: bool


class Transport:
    """The members of a process group, who must all make it together and within `patience` seconds.

    `control` joins them all, apart from any mesh.
    """

    def __init__(self, group: dist.ProcessGroup, patience: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._global_ranks = dist.get_process_group_ranks(group)
        self._patience = patience
        store = group.get_group_store()
        self._name = f"zoo-{group.group_name}-{store.add(f'zoo-networks-{self.rank}', 1)}"
        self.store = dist.PrefixStore(self._name, store)
        self._serial = itertools.count()
        self._segments: list[Segment] = []
        self._groups: list[LazyGroup] = []
        self._links: list[Link] = []
        self.stall = StallDetector()
        me = Peer(host_identity(), os.getpid(), frozenset(os.sched_getaffinity(0)), library() is not None)
        self.peers: list[Peer] = self._exchange_by_store(me)
        self.neighbours = [rank for rank, peer in enumerate(self.peers) if peer.host == me.host]
        cores = frozenset().union(*(self.peers[rank].cores for rank in self.neighbours))
        core_count = min(len(cores), quota_cores() or len(cores))
        self.cores_per_rank = core_count // len(self.neighbours)
        self.control = self._connect(list(range(self.size)), "gloo", self._exchange_by_store)
        self._control_links = list(self._links)

    def mesh(self, layout: Layout, device: torch.device) -> Mesh:
        gpu = gpu_identity(device) if device.type == "cuda" else None
        gpus = self.control.all_gather_objects(gpu)

        def connect(members: list[int]) -> Communicator:
            count = len(members)
            nccl = len({gpus[member] for member in members} - {None}) == count
            host = self._connect(
                members, "cpu:gloo,cuda:nccl" if nccl else "gloo", self.control.all_gather_objects
            )
            # Named on every rank, needed or not, so that later names agree.
            up, down = self._group(members, "nccl"), self._group(members, "nccl")
            if nccl:
                self.stall.gpu = device if count > 1 else self.stall.gpu
                return NcclCommunicator(host, device, up, down, self.stall)
            return StagedCommunicator(host, device) if gpu else host

        mesh = Mesh.build(layout, self.rank, device, connect)
        if isinstance(mesh.pp, NcclCommunicator):
            mesh.pp.connect_stages()
        return mesh

    def flush(self) -> None:
        """Wait until what `control` has sent no longer depends on this process, which may then exit."""
        for link in self._control_links:
            link.flush()

    def abort(self) -> None:
        """Turn waits into errors, from any thread. NCCL waits for any graph that holds its collectives."""
        for segment in self._segments:
            segment.abort()
        # Side by side, since one communicator's end may wait for another's.
        run_bounded(group.abort for group in self._groups)

    def close(self) -> None:
        """No other thread may be communicating, and no graph may hold a collective."""
        self.stall.gpu = None
        for segment in self._segments:
            segment.abort()
        for link in self._links:
            if isinstance(link, RingLink):
                link.flush()
        for segment in self._segments:
            segment.close()
        run_bounded([self._close_groups])

    def _close_groups(self) -> None:
        for group in self._groups:
            group.close()

    def _exchange_by_store(self, message: Any) -> list[Any]:
        prefix = f"exchange-{next(self._serial)}"
        keys = [f"{prefix}-{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], pickle.dumps(message).hex())
        try:
            self.store.wait(keys, timedelta(seconds=self._patience))
        except RuntimeError as error:
            late = ", ".join(f"rank {rank}" for rank, key in enumerate(keys) if not self.store.check([key]))
            raise RuntimeError(f"{late} did not join within {self._patience:g} s") from error
        return [pickle.loads(bytes.fromhex(value.decode())) for value in self.store.multi_get(keys)]

    def _group(self, members: list[int], backend: str) -> LazyGroup:
        name = f"{self._name}-{next(self._serial)}-{members[0]}"
        global_ranks = [self._global_ranks[member] for member in members]
        self._groups.append(LazyGroup(self.store, name, global_ranks, backend, self._patience))
        return self._groups[-1]

    def _connect(self, members: list[int], backend: str, exchange: Exchange) -> GroupCommunicator:
        """Every rank calls this at once, each with the members of its own communicator."""
        rank, size = members.index(self.rank), len(members)
        group = self._group(members, backend)
        if size == 1:
            return GroupCommunicator(rank, size, group, {})
        near = [member for member in members if member in self.neighbours]
        segment = self._share(near, exchange)
        links: dict[tuple[int, int], Link] = {}
        for stream, (peer, member) in itertools.product(STREAMS, enumerate(members)):
            if peer != rank and segment and member in near:
                links[stream, peer] = RingLink(segment, stream, near.index(member))
            elif peer != rank:
                links[stream, peer] = GlooLink(group, stream, peer)
        self._links += links.values()
        if segment and near == members:
            return SharedCommunicator(rank, size, group, links, segment)
        group()  # now, as its first use may involve only two members
        return GroupCommunicator(rank, size, group, links)

    def _share(self, near: list[int], exchange: Exchange) -> Segment | None:
        """A segment for the ranks in `near`, if all of them can map it."""
        possible = len(near) > 1 and all(self.peers[member].has_library for member in near)
        spin = self.cores_per_rank > 0
        segment = Segment(0, len(near), None, spin=spin) if possible and self.rank == near[0] else None
        path = exchange(segment and segment.path)[near[0]]
        if path and not segment:
            with suppress(OSError):  # a sandbox may hide other processes' descriptors
                segment = Segment(near.index(self.rank), len(near), path, spin=spin)
        if segment:
            self._segments.append(segment)
        mapped = exchange(segment is not None)
        return segment if all(mapped[member] for member in near) else None
