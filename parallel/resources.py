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
_VERSION_2 = ""  # version 2 has one group for all controllers, and lists it with no controller's name


class _Memory(NamedTuple):
    limit: int
    used: int  # leaves out the cache of files, which the kernel frees before it kills a process


def quota_cores() -> int | None:
    """How many cores the CPU quota keeps busy, or None if there is no quota."""
    quotas = []
    for folder in _group_folders("cpu"):
        fields = _read_text(folder / "cpu.max").split()
        if not fields:
            fields = [_read_text(folder / "cpu.cfs_quota_us"), _read_text(folder / "cpu.cfs_period_us")]
        # With no quota, version 2 writes "max" and version 1 writes -1.
        if all(field.isdigit() for field in fields):
            quota, period = map(int, fields)
            quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def usable_cores() -> int:
    """How many cores this process can keep busy."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # only Linux ties a process to some of the cores
        cores = len(os.sched_getaffinity(0))
    quota = quota_cores()
    return min(cores, quota) if quota else cores


def total_memory() -> int:
    """The bytes that this process could use if nothing else ran."""
    import psutil  # a host that runs only on GPUs may lack it

    limits = [memory.limit for memory in _group_memories()]
    return min([psutil.virtual_memory().total, *limits])


def available_memory() -> int:
    """The bytes that can still be allocated."""
    import psutil

    unused_bytes = [max(memory.limit - memory.used, 0) for memory in _group_memories()]
    return min([psutil.virtual_memory().available, *unused_bytes])


def _group_memories() -> Iterator[_Memory]:
    for folder in _group_folders("memory"):
        stats = dict(line.split() for line in _read_text(folder / "memory.stat").splitlines())
        limit = _read_text(folder / "memory.max")
        if limit:  # version 2
            usage = _read_text(folder / "memory.current")
            file_caches = ("active_file", "inactive_file")
        else:
            # Version 1's hierarchical limit includes those of the groups above, which a container cannot see.
            limit = stats.get("hierarchical_memory_limit") or _read_text(folder / "memory.limit_in_bytes")
            usage = _read_text(folder / "memory.usage_in_bytes")
            file_caches = ("total_active_file", "total_inactive_file")
        if limit.isdigit():
            cached = sum(int(stats.get(name, 0)) for name in file_caches)
            used = max(int(usage or 0) - cached, 0)
            yield _Memory(int(limit), used)


def _group_folders(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, wherever `controller` is mounted."""
    groups = _process_groups()
    for line in _read_text(_ROOT / "proc/self/mountinfo").splitlines():
        # A line reads "ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS".
        mount, _, file_system = line.partition(" - ")
        file_system_type, *_, options = file_system.split(" ")
        group = None
        if file_system_type == "cgroup2":
            group = groups.get(_VERSION_2)
        elif file_system_type == "cgroup" and controller in options.split(","):
            group = groups.get(controller)
        if group is None:
            continue
        mounted_group, mount_point = map(_unescaped, mount.split(" ")[3:5])
        # Some containers mount their own group under another name than the one that they list for it.
        subfolder = (
            group.relative_to(mounted_group) if group.is_relative_to(mounted_group) else PurePosixPath()
        )
        for path in (subfolder, *subfolder.parents):
            yield _ROOT / mount_point.lstrip("/") / path


def _process_groups() -> dict[str, PurePosixPath]:
    """The control groups that this process is in, by controller."""
    groups = {}
    for line in _read_text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in controllers.split(","):
            groups[controller] = PurePosixPath(group)
    return groups


def _unescaped(path: str) -> str:
    """The list of mounts writes spaces and backslashes as octal codes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read_text(file: Path) -> str:
    """A file's text, which is empty if this system or this group has no such file."""
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""
