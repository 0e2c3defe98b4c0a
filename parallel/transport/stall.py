"""Detects a GPU that has stopped, as it does in a collective that another rank never joins."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch


class StallDetector:
    """Keeps a CUDA event in the GPU's queue, and measures how long the GPU takes to reach it.

    NCCL has a watchdog of its own, but that misses the collectives within a CUDA graph.
    """

    def __init__(self) -> None:
        self.gpu: torch.device | None = None  # set once this rank uses NCCL
        self._event: torch.cuda.Event | None = None
        self._stalled_seconds = 0.0
        self._is_waiting_on_host = False

    def tick(self, seconds: float) -> float:
        """Note that `seconds` have passed, and return for how long the GPU has made no progress."""
        self._stalled_seconds += seconds
        with suppress(RuntimeError):  # a CUDA error is reported by the call that caused it
            if self.gpu is None:
                self._stalled_seconds = 0.0
            elif self._has_progressed():
                self._event = torch.cuda.Event()
                self._stalled_seconds = 0.0
                self._event.record(torch.cuda.default_stream(self.gpu))
        return self._stalled_seconds

    def _has_progressed(self) -> bool:
        if self._is_waiting_on_host:
            return False
        return self._event is None or self._event.query()

    @contextmanager
    def waiting_on_host(self) -> Iterator[None]:
        """Count the block as a stall. While NCCL connects, it waits on the host, where no event shows it."""
        self._is_waiting_on_host = True
        try:
            yield
        finally:
            self._is_waiting_on_host = False
