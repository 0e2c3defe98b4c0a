"""The caller's record of the requests in flight, kept up to date by the engine's reports."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from zoo.client.generation.output import OutputBuilder
from zoo.engine.request import EngineRequest, Report

_COUNTS = (
    "steps",
    "computed_tokens",
    "cached_tokens",
    "generated_tokens",
    "drafted_tokens",
    "accepted_tokens",
)


@dataclass
class CallProgress:
    """How far the requests of one call have come together."""

    unfinished: int
    tokens: int = 0  # of their prompts and `max_tokens`
    error: BaseException | None = None


@dataclass(eq=False)
class TrackedRequest:
    request: EngineRequest
    builder: OutputBuilder
    call: CallProgress
    counted: int = 0  # its part of the call's progress
    listeners: set[Callable[[], object]] = field(default_factory=set)  # called after each change

    @property
    def done(self) -> bool:
        return bool(self.builder.finish_reason) or self.call.error is not None

    def count(self, tokens: int) -> None:
        self.call.tokens += max(tokens - self.counted, 0)
        self.counted = max(tokens, self.counted)


class Tracker:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self.unfinished: dict[int, TrackedRequest] = {}
        self.submitted: set[int] = set()  # those among them that no blocked caller waits for
        self.counts = Counter(dict.fromkeys(_COUNTS, 0))
        self.lock = threading.RLock()
        self._running = 0

    def stats(self) -> dict[str, int]:
        with self.lock:
            running = min(self._running, len(self.unfinished))
            return {**self.counts, "running": running, "waiting": len(self.unfinished) - running}

    def take(self, reports: list[Report]) -> list[int]:
        """Returns the requests that ended here, at a stop text, and that the engine must be told of."""
        stopped = []
        with self.lock:
            self._running = sum(report.running for report in reports)
            for report in reports:
                self.counts.update(report.counts)
                for number, tokens in report.prefilled.items():
                    if tracked := self.unfinished.get(number):
                        tracked.count(tokens)
                for number, ids, logprobs in _by_request(report):
                    if tracked := self.unfinished.get(number):
                        finish = report.finished.get(number, "")
                        if finish == "error":
                            tracked.call.error = RuntimeError(report.errors[number])
                            self._end(tracked)
                            continue
                        top = report.top.get(number, ())
                        self._add(tracked, ids, logprobs, report.weight_version, finish, top)
                        if tracked.done and not finish:
                            stopped.append(number)
        return stopped

    def abort(self, numbers: Iterable[int]) -> list[int]:
        """Returns those that had not ended yet."""
        with self.lock:
            found = [number for number in numbers if number in self.unfinished]
            for number in found:
                self._add(self.unfinished[number], [], [], 0, "abort")
        return found

    def fail(self, error: BaseException) -> list[int]:
        """End every request with `error`, and return them."""
        with self.lock:
            found = list(self.unfinished)
            for number in found:
                self.unfinished[number].call.error = error
                self._end(self.unfinished[number])
        return found

    def _add(self, tracked: TrackedRequest, *news: Any) -> None:
        builder = tracked.builder
        self.counts["generated_tokens"] += builder.add(*news)
        if builder.finish_reason:
            self._end(tracked)
        else:
            tracked.count(len(builder.prompt) + len(builder.token_ids))
            _tell(tracked)

    def _end(self, tracked: TrackedRequest) -> None:
        request = tracked.request
        del self.unfinished[request.id]
        self.submitted.discard(request.id)
        tracked.count(len(request.prompt.ids) + request.max_tokens)
        tracked.call.unfinished -= 1
        _tell(tracked)


def _tell(tracked: TrackedRequest) -> None:
    for listener in list(tracked.listeners):
        listener()


def _by_request(report: Report) -> Iterator[tuple[int, list[int], list[float]]]:
    if not len(report.ids):
        return
    order = report.requests.argsort(kind="stable")
    numbers = report.requests[order]
    ids = report.ids[order].tolist()
    logprobs = report.logprobs[order].tolist()
    cuts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(ids)]
    for number, (start, stop) in zip(numbers[cuts[:-1]].tolist(), pairwise(cuts), strict=True):
        yield number, ids[start:stop], logprobs[start:stop]
