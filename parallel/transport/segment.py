"""Memory shared by ranks of one host, and the C code that works on it."""

import ctypes
import functools
import mmap
import os
from pathlib import Path
from typing import Any

from parallel import native

_ABORTED = 1
_SPIN_NS = 1_000_000


class Aborted(RuntimeError):
    """A rank stopped waiting for the others, because one has failed or the group was closed."""

    def __init__(self) -> None:
        super().__init__("the ranks can no longer communicate: one has failed, or they were closed")


@functools.cache
def library() -> Any:
    """The compiled transport, or None without a compiler."""
    try:
        return native.load_library(Path(__file__).parent, ["-fno-trapping-math", "-Wl,-Bsymbolic"])
    except native.BuildError:
        return None


def host_identity() -> str:
    """Equal for processes that may share a segment. Containers can have one hostname and yet be apart."""
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
    return " ".join([Path("/proc/sys/kernel/random/boot_id").read_text().strip(), *namespaces])


class _Seat(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("address", "rank", "size", "spin_ns", "aborted")]


class Segment:
    """One rank's mapping of a segment. The memory has no name, so it goes with its last process.

    Rank 0 makes it, and the others open that one's `path`.
    """

    def __init__(self, rank: int, size: int, path: str | None, *, spin: bool) -> None:
        length = ctypes.c_int64()
        native.call(library().segment_bytes, size, ctypes.addressof(length))
        self._descriptor = os.open(path, os.O_RDWR) if path else os.memfd_create("zoo")
        os.ftruncate(self._descriptor, length.value)
        self._memory = mmap.mmap(self._descriptor, length.value)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._seat = _Seat(address, rank, size, _SPIN_NS if spin else 0, False)
        self._seat_address = ctypes.addressof(self._seat)

    def call(self, function: Any, *arguments: native.Argument) -> int:
        status = native.call(function, self._seat_address, *arguments)
        if status == _ABORTED:
            raise Aborted
        return status

    def abort(self) -> None:
        """End every wait, in any thread, and refuse further calls."""
        self._seat.aborted = True

    def close(self) -> None:
        """No thread may be inside a call."""
        self.abort()
        self._memory.close()
        os.close(self._descriptor)
