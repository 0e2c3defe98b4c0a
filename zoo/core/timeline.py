"""Records when a rank works and when it waits, for `model.trace`."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch

_MOST_SPANS = 200_000  # of one rank, which bounds the memory of a trace that is left on
_NOT_RECORDING = nullcontext()


class Span(NamedTuple):
    name: str
    is_work: bool  # or else a wait for another rank
    start: float  # in seconds of `time.monotonic`
    stop: float
    details: dict[str, int]


class Timeline:
    """It does nothing until `start`. Spans do not nest."""

    def __init__(self) -> None:
        self.is_recording = False
        self._device = torch.device("cpu")
        self._spans: list[Span] = []

    def start(self, device: torch.device) -> None:
        self.is_recording = True
        self._device = device
        self._spans = []

    def stop(self) -> tuple[list[Span], bool]:
        """The spans, and whether they are all of them."""
        spans = self._spans
        self.is_recording = False
        self._spans = []
        return spans, len(spans) < _MOST_SPANS

    def work(self, name: str, **details: int) -> AbstractContextManager[None]:
        return self._span(name, True, details) if self.is_recording else _NOT_RECORDING

    def wait(self, name: str, **details: int) -> AbstractContextManager[None]:
        return self._span(name, False, details) if self.is_recording else _NOT_RECORDING

    @contextmanager
    def _span(self, name: str, is_work: bool, details: dict[str, int]) -> Iterator[None]:
        start = time.monotonic()
        yield
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # the block has only queued its work
        if len(self._spans) < _MOST_SPANS:
            self._spans.append(Span(name, is_work, start, time.monotonic(), details))
