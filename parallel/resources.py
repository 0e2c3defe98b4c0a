"""The cores and the memory that this process may use: the host's, within the limits of its control groups.

A container sees all of its host's cores and memory. Its own share is written in a control group of version 1
or 2, and every group above that one limits it too.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")


class _Memory(NamedTuple):
    limit: int
    used: int  # without the cache of files, which the kernel gives up before it ends a process


def quota_cores() -> int | None:
    """How many cores the CPU quota keeps busy, or None if there is no quota."""
    quotas = []
    for folder in _group_folders("cpu"):
        fields = _text(folder / "cpu.max").split()
        if not fields:
            fields = [_text(folder / "cpu.cfs_quota_us"), _text(folder / "cpu.cfs_period_us")]
        # With no quota, version 2 writes "max" and version 1 writes -1.
        if all(field.isdigit() for field in fields):
            quota, period = map(int, fields)
            quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def usable_cores() -> int:
    # Only Linux ties a process to some of the cores.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, quota_cores() or cores)


def total_memory() -> int:
    import psutil  # a host that runs only on GPUs may lack it

    limits = [memory.limit for memory in _group_memories()]
    return min([psutil.virtual_memory().total, *limits])


def available_memory() -> int:
    """The bytes that can still be allocated."""
    import psutil

    rooms = [max(memory.limit - memory.used, 0) for memory in _group_memories()]
    return min([psutil.virtual_memory().available, *rooms])


def _group_memories() -> Iterator[_Memory]:
    for folder in _group_folders("memory"):
        stats = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
        if limit := _text(folder / "memory.max"):
            usage = _text(folder / "memory.current")
            file_caches = ("active_file", "inactive_file")
        else:
            # The hierarchical limit includes those of the groups above, which a container cannot see.
            limit = stats.get("hierarchical_memory_limit") or _text(folder / "memory.limit_in_bytes")
            usage = _text(folder / "memory.usage_in_bytes")
            file_caches = ("total_active_file", "total_inactive_file")
        if limit.isdigit():
            cached = sum(int(stats.get(name, 0)) for name in file_caches)
            yield _Memory(int(limit), max(int(usage or 0) - cached, 0))


def _group_folders(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, wherever `controller` may be mounted."""
    groups: dict[str, PurePosixPath] = {}  # by controller, and under "" for version 2
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(name))
    for line in _text(_ROOT / "proc/self/mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind == "cgroup2":
            group = groups.get("")
        elif kind == "cgroup" and controller in options.split(","):
            group = groups.get(controller)
        else:
            continue
        if group is None:
            continue
        top_group, mount_point = map(_unescaped, mount.split(" ")[3:5])
        # Some containers mount their own group under another name than the one that they list for it.
        below = group.relative_to(top_group) if group.is_relative_to(top_group) else PurePosixPath()
        for path in (below, *below.parents):
            yield _ROOT / mount_point.lstrip("/") / path


def _unescaped(path: str) -> str:
    """The list of mounts writes spaces and backslashes as octal codes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _text(file: Path) -> str:
    """Empty for a file that this system or this group does not have."""
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""
