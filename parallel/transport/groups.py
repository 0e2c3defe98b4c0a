"""Makes torch process groups with no help from the ranks that are not their members.

torch has no public way to do that, so this module has all of zoo's private calls into c10d.
tests/parallel/test_groups.py checks each of them against the installed torch.
"""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from parallel.transport.network import LOOPBACK, Interface, gloo_listening_on
from parallel.transport.segment import Aborted

# The timeout of collectives. A healthy rank may take any time, and heartbeats find the ranks that are not.
FOREVER = timedelta(days=365)
_SHUTDOWN_SECONDS = 10.0
_UNUSED_TAG = 1 << 20  # far from the tags of torch's own tools, so that nothing is ever sent under it


def run_with_deadline(jobs: Iterable[Callable[[], object]]) -> None:
    """Run `jobs` in a thread each, and stop waiting after a while. Ending an NCCL group may never return."""
    threads = [threading.Thread(target=job, name="zoo-ending", daemon=True) for job in jobs]
    deadline = time.monotonic() + _SHUTDOWN_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


def default_group() -> dist.ProcessGroup:
    world = dist.group.WORLD
    assert world is not None, "torch.distributed is not initialised"
    return world


class LazyGroup:
    """A process group of the global ranks `members`, which is made when `get` is first called.

    For Gloo, that call waits up to `start_timeout` seconds for the other members to make it too.
    """

    def __init__(
        self,
        store: dist.Store,
        name: str,
        members: list[int],
        backend: str,
        start_timeout: float,
        interface: Interface = LOOPBACK,
    ) -> None:
        self._store = store
        self._name = name
        self._members = members
        self._backend = backend
        self._start_timeout = start_timeout
        self._interface = interface
        self._group: dist.ProcessGroup | None = None
        self._is_aborted = False

    @property
    def is_made(self) -> bool:
        return self._group is not None

    def get(self) -> dist.ProcessGroup:
        if self._is_aborted:
            raise Aborted
        if self._group is None:
            with gloo_listening_on(self._interface):
                self._group = self._make()
        return self._group

    def _make(self) -> dist.ProcessGroup:
        # The public `new_group` needs either the whole world, or members that have all made equally many
        # groups. So this takes the steps of `new_group` itself.
        world = default_group()
        # If the world is bound to a device, torch would split its NCCL communicator, which takes every rank.
        bound_device = world.bound_device_id
        world.bound_device_id = None
        try:
            group, _ = c10d._new_process_group_helper(
                len(self._members),
                self._members.index(dist.get_rank()),
                self._members,
                dist.Backend(self._backend),
                self._store,
                self._name,  # type: ignore[arg-type]
                timeout=timedelta(seconds=self._start_timeout),
            )
        finally:
            world.bound_device_id = bound_device
        c10d._world.pg_group_ranks[group] = {member: rank for rank, member in enumerate(self._members)}
        c10d._set_pg_timeout(FOREVER, group)
        return group

    def abort(self) -> None:
        """Make the operations fail that other threads are waiting for."""
        self._is_aborted = True
        group = self._group
        if group is None:
            return
        if "gloo" in self._backend:
            _close_gloo_connections(group)
        if "nccl" in self._backend:
            group.abort()

    def close(self) -> None:
        self._is_aborted = True
        if self._group in c10d._world.pg_map:  # the program may have destroyed all groups already
            dist.destroy_process_group(self._group)
        self._group = None


def _close_gloo_connections(group: dist.ProcessGroup) -> None:
    """Gloo has no abort, but it closes all of a group's connections when a receive times out."""
    for peer in range(group.size()):
        if peer == group.rank():
            continue
        with suppress(RuntimeError):
            hopeless_receive = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
            hopeless_receive.wait(timedelta(milliseconds=1))
