"""Ordered streams of records between two ranks, whose sender never waits."""

import ctypes
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor

from parallel.transport.segment import Segment, library


class Link(ABC):
    """Both directions of one stream to one peer. A record is the bytes of a contiguous CPU tensor."""

    def __init__(self) -> None:
        self._backlog: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition()

    @abstractmethod
    def write(self, record: Tensor) -> None: ...

    @abstractmethod
    def read_length(self) -> int:
        """Wait for the next record, which `read` must then take, and give its bytes."""

    @abstractmethod
    def read(self, record: Tensor) -> None: ...

    def flush(self) -> None:
        """Wait until nothing that was written still depends on this process."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog)

    def _defer(self, job: Callable[[], object]) -> None:
        with self._changed:
            self._backlog.append(job)
            if len(self._backlog) == 1:
                threading.Thread(target=self._drain, name="zoo-link", daemon=True).start()

    def _drain(self) -> None:
        while True:
            # A lost peer is reported by whoever next reads from it.
            with suppress(RuntimeError):
                self._backlog[0]()
            with self._changed:
                self._backlog.popleft()
                if not self._backlog:
                    self._changed.notify_all()
                    return


class RingLink(Link):
    """Through shared memory. What does not fit in the ring is written by a thread."""

    def __init__(self, segment: Segment, stream: int, peer: int) -> None:
        super().__init__()
        self._call = segment.call
        self._ring = (stream, peer)
        self._length = ctypes.c_int64()

    def write(self, record: Tensor) -> None:
        if self._backlog or self._call(library().ring_offer, *self._ring, record, record.nbytes):
            copy = record.clone()
            self._defer(lambda: self._call(library().ring_write, *self._ring, copy, copy.nbytes))

    def read_length(self) -> int:
        self._call(library().ring_read, *self._ring, ctypes.addressof(self._length), 8)
        return self._length.value

    def read(self, record: Tensor) -> None:
        self._call(library().ring_read, *self._ring, record, record.nbytes)


class GlooLink(Link):
    """Through a Gloo group, under tags apart from those of torch's own tools."""

    FIRST_TAG = 1 << 20

    def __init__(self, group: Callable[[], dist.ProcessGroup], stream: int, peer: int) -> None:
        super().__init__()
        self._group = group
        self._route = (peer, self.FIRST_TAG + stream)

    def write(self, record: Tensor) -> None:
        self._send(torch.tensor([record.nbytes], device="cpu"))
        if record.nbytes:
            self._send(record.clone())

    def read_length(self) -> int:
        length = torch.empty(1, dtype=torch.int64, device="cpu")
        self.read(length)
        return int(length)

    def read(self, record: Tensor) -> None:
        if record.nbytes:
            self._group().recv([record], *self._route).wait()

    def _send(self, tensor: Tensor) -> None:
        self._defer(self._group().send([tensor], *self._route).wait)
