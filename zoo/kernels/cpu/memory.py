"""Memory on huge pages, for weights, the KV cache and large results."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict, deque

import torch
from torch import Tensor

from parallel.native import recording

_SMALL_WEIGHT = 256 << 10
_CHUNK = 64 << 20
REUSED_RESULTS = range((1 << 20) + 1, (64 << 20) + 1)  # bytes
_IDLE_BLOCKS = 4  # of each size: as many as a layer holds at once


def huge_pages(nbytes: int) -> memoryview:
    block = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        block.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(block)


class WeightMemory:
    """Lays weights end to end on huge pages, which few of them would fill alone.

    A chunk is freed with the last weight in it. Its unused end is never touched, so it takes no memory.
    """

    def __init__(self) -> None:
        self._rest = memoryview(b"")

    def take(self, nbytes: int) -> Tensor:
        if nbytes < _SMALL_WEIGHT:
            return torch.empty(nbytes, dtype=torch.uint8)
        if nbytes > len(self._rest):
            self._rest = huge_pages(max(nbytes, _CHUNK))
        taken = self._rest[:nbytes]
        self._rest = self._rest[nbytes + -nbytes % 64 :]
        return torch.frombuffer(taken, dtype=torch.uint8)


class ResultMemory:
    """Reuses the memory of large results.

    `malloc` hands such memory back to the system, and each layer would then fault it in again, which can take
    longer than the kernel that fills it.
    """

    def __init__(self) -> None:
        self._idle: dict[int, deque[memoryview]] = defaultdict(lambda: deque(maxlen=_IDLE_BLOCKS))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes not in REUSED_RESULTS or recording.listener:  # a recording lends buffers of its own
            return torch.empty(shape, dtype=dtype, device="cpu")
        size = 1 << (nbytes - 1).bit_length()
        idle = self._idle[size]
        try:
            block = idle.pop()
        except IndexError:
            block = huge_pages(size)
        loan = block[:nbytes]  # lives as long as the tensor's storage
        weakref.finalize(loan, idle.append, block)
        return torch.frombuffer(loan, dtype=dtype).view(shape)
