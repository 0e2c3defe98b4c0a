"""torch allows a process one capture of a CUDA graph at a time, and no other work on a GPU meanwhile."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


class CaptureLock:
    """Any number of threads may be `working`, or else one may be `capturing`."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._working: set[int] = set()
        self._captures: list[int] = []  # the threads that wait to capture; the first goes next

    @contextmanager
    def working(self) -> Iterator[None]:
        """For a stretch of work, such as a step. Captures go first, or busy engines could starve them."""
        thread = threading.get_ident()
        if thread in self._working:
            yield
            return
        try:
            self._start_working(thread)
            yield
        finally:
            with self._changed:
                self._working.discard(thread)
                self._changed.notify_all()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """A thread that is `working` may ask. It does not count as such while it waits."""
        thread = threading.get_ident()
        was_working = thread in self._working
        try:
            with self._changed:
                self._captures.append(thread)
                self._working.discard(thread)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._captures[0] == thread and not self._working)
            yield
        finally:
            with self._changed:
                self._captures.remove(thread)
                self._changed.notify_all()
            if was_working:
                self._start_working(thread)

    def _start_working(self, thread: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._captures)
            self._working.add(thread)


CAPTURE_LOCK = CaptureLock()


def working_on(device: torch.device) -> AbstractContextManager:
    """Within this, no other thread captures a CUDA graph, if `device` is a GPU."""
    return CAPTURE_LOCK.working() if device.type == "cuda" else nullcontext()
