"""Chooses where the ranks come from."""

import os
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from parallel.launch.ranks import InProcess, Ranks, check_limits
from parallel.launch.workers import Workers
from parallel.resources import quota_cores


def launched_size(group: Any = None) -> int | None:
    """The size of `group`, of the initialised default group, or of torchrun's world. None without these."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_initialized():
        size = dist.get_world_size(group)
        if size < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group that it passed")
        return size
    if group is not None:
        raise ValueError(f"group={group!r} was given, but torch.distributed is not initialised")
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return int(os.environ["WORLD_SIZE"])
    return None


def start_ranks(
    size: int, *, group: Any = None, timeout: float = 600.0, preload: Sequence[str] = ()
) -> Ranks:
    """`size` ranks: this process alone, the launched ranks if there are any, or else new workers.

    A rank that gives no sign of life for `timeout` seconds has failed. Workers import `preload` first.
    """
    check_limits(size, timeout)
    launched = launched_size(group)
    if launched not in (None, size) and (size > 1 or group is not None):
        holder = "the program was launched with" if group is None else "the group has"
        raise ValueError(f"the layout needs {size} ranks, but {holder} {launched}")
    if size == 1:
        _fit_threads_to_quota()
        return InProcess()
    if launched is None:
        return Workers(size, timeout=timeout, preload=preload)
    from parallel.launch.launched import Launched

    return Launched(group, timeout)


@cache
def _fit_threads_to_quota() -> None:
    """torch starts a thread for each of the host's cores. This runs once, so a later choice stays."""
    if os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        return
    quota = quota_cores()
    if quota is None:
        return
    import torch  # a caller of workers does without it

    if quota < torch.get_num_threads():
        torch.set_num_threads(quota)
