"""Chooses where the ranks come from: this process, new workers, or processes that were launched already."""

import os
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from parallel.launch.ranks import InProcess, Ranks, check_size_and_timeout
from parallel.launch.workers import Workers
from parallel.resources import quota_cores

_TORCHRUN_VARIABLES = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


def launched_size(group: Any = None) -> int | None:
    """The size of `group`, of the initialised default group, or of torchrun's world. None without these."""
    dist = sys.modules.get("torch.distributed")  # a program that has not imported it has no group
    if dist is not None and dist.is_initialized():
        size = dist.get_world_size(group)
        if size < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group that it passed")
        return size
    if group is not None:
        raise ValueError(f"group={group!r} was given, but torch.distributed is not initialised")
    if _TORCHRUN_VARIABLES.issubset(os.environ):
        return int(os.environ["WORLD_SIZE"])
    return None


def start_ranks(
    size: int, *, group: Any = None, timeout: float = 600.0, preload: Sequence[str] = ()
) -> Ranks:
    """Give `size` ranks: this process alone, the launched ranks if there are any, or else new workers.

    A rank that gives no sign of life for `timeout` seconds has failed. Workers import `preload` first.
    """
    check_size_and_timeout(size, timeout)
    launched_count = launched_size(group)
    if group is not None and launched_count != size:
        raise ValueError(f"the layout needs {size} ranks, but the group has {launched_count}")
    if size == 1:  # each process of a launched program may have a whole model of its own
        _fit_threads_to_quota()
        return InProcess()
    if launched_count is None:
        return Workers(size, timeout=timeout, preload=preload)
    if launched_count != size:
        raise ValueError(f"the layout needs {size} ranks, but the program was launched with {launched_count}")

    from parallel.launch.launched import Launched  # this imports torch

    return Launched(group, timeout)


@cache
def _fit_threads_to_quota() -> None:
    """Keep torch, which starts a thread for each of the host's cores, within a container's CPU quota.

    This runs only once, so that a number of threads that the program sets later stays.
    """
    if "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ:
        return
    quota = quota_cores()
    if quota is None:
        return
    import torch  # not at the top, since a caller of workers does without it

    if quota < torch.get_num_threads():
        torch.set_num_threads(quota)
