"""Links between two ranks, which carry records in order and never make the sender wait."""

import ctypes
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

from torch import Tensor

from parallel.transport.segment import RING_FULL, Segment, library


class Link(ABC):
    """Both directions of one stream to one peer. A record is the bytes of a contiguous CPU tensor.

    Whatever part of a write would have to wait goes into a backlog, which a thread works off in order.
    """

    with_backlog: ClassVar[set["Link"]] = set()  # of this process, so that no flush has to ask every link

    def __init__(self) -> None:
        self._backlog: deque[Callable[[], object]] = deque()
        self._backlog_changed = threading.Condition()

    @abstractmethod
    def write(self, record: Tensor) -> None:
        """Send a record. The caller may overwrite `record` at once."""

    def lend(self, record: Tensor) -> None:
        """Like `write`, but the caller leaves `record` as it is until `flush`, which may spare a copy."""
        self.write(record)

    @abstractmethod
    def read_length(self) -> int:
        """Wait for the next record and return its length in bytes. `read` must then take that record."""

    @abstractmethod
    def read(self, record: Tensor) -> None:
        """Fill `record`, which must have the length that `read_length` gave."""

    def flush(self) -> None:
        """Wait until nothing that was written still depends on this process."""
        with self._backlog_changed:
            self._backlog_changed.wait_for(lambda: not self._backlog)

    def _defer(self, job: Callable[[], object]) -> None:
        with self._backlog_changed:
            self._backlog.append(job)
            if len(self._backlog) == 1:
                Link.with_backlog.add(self)
                threading.Thread(target=self._work_off_backlog, name="zoo-link", daemon=True).start()

    def _work_off_backlog(self) -> None:
        while True:
            # A job stays in the backlog while it runs, so that later writes queue up behind it.
            with suppress(RuntimeError):  # whoever next reads from a lost peer reports the loss
                self._backlog[0]()
            with self._backlog_changed:
                self._backlog.popleft()
                if not self._backlog:
                    Link.with_backlog.discard(self)
                    self._backlog_changed.notify_all()
                    return


class RingLink(Link):
    """A link through ring buffers in shared memory. `peer` is counted among the ranks of the segment."""

    def __init__(self, segment: Segment, stream: int, peer: int) -> None:
        super().__init__()
        self._segment = segment
        self._stream = stream
        self._peer = peer
        self._length = ctypes.c_int64()

    def write(self, record: Tensor) -> None:
        if not self._write_at_once(record):
            self._write_later(record.clone())

    def lend(self, record: Tensor) -> None:
        if not self._write_at_once(record):
            self._write_later(record)

    def _write_at_once(self, record: Tensor) -> bool:
        """Returns whether there was room."""
        return not self._backlog and self._call(library().ring_try_write, record, record.nbytes) != RING_FULL

    def _write_later(self, record: Tensor) -> None:
        self._defer(lambda: self._call(library().ring_write, record, record.nbytes))

    def read_length(self) -> int:
        self._call(library().ring_read, ctypes.addressof(self._length), ctypes.sizeof(self._length))
        return self._length.value

    def read(self, record: Tensor) -> None:
        self._call(library().ring_read, record, record.nbytes)

    def _call(self, function: object, data: Tensor | int, length: int) -> int:
        return self._segment.call(function, self._stream, self._peer, data, length)
