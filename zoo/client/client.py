"""The caller's way to a model's ranks, which every thread shares.

The ranks run one call at a time, and callers take turns. One kind of call runs the engine, for all requests
at once, and pauses as soon as another call waits. A thread that waits for its own requests makes that call
itself, so that a lone rank computes on the program's thread. Submitted requests get a background thread.

Signal handlers are held back meanwhile, so that none can leave a call or this bookkeeping half done.
"""

import atexit
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from parallel.launch import Ranks
from parallel.launch.ranks import OnNote
from zoo.client.generation.tracker import TrackedRequest, Tracker
from zoo.core.interrupts import HeldSignals, Interruptible
from zoo.engine.request import Abort, Pause, Report, Submit
from zoo.rank import models
from zoo.rank.generation import run_engine
from zoo.rank.runtime import Runtime

_LINGER_SECONDS = 2.0  # for which the background thread waits for the next request
_TICK_SECONDS = 0.1  # between looks for a signal
_INSISTING = 2  # presses of Ctrl-C that end a call at once
_CLOSE_SECONDS = 30.0  # for a step to end, after which closing ends the ranks under it


class QueueFull(ValueError):
    """`submit` was called while `max_requests` were unfinished."""


class Client:
    def __init__(self, ranks: Ranks, key: int, max_requests: int) -> None:
        self.ranks, self.key, self.max_requests = ranks, key, max_requests
        self.tracker, self.numbers = Tracker(), itertools.count()
        self.closed = False
        self._why_closed = ""
        self.abandoned: deque[int] = deque()  # the garbage collector adds to these, so they need no lock
        # True once the program has `module`, since the engine looks for edits to that as it starts.
        self.pauses_for_requests = False
        self._pid = os.getpid()
        self._changed = threading.Condition(self.tracker.lock)
        self._turns: deque[object] = deque()  # the first is being taken
        self._holder: int | None = None  # the thread that is taking it
        self._engine_runs = False  # and has not been asked to pause
        self._background: threading.Thread | None = None

    def require_usable(self) -> None:
        if self.closed:
            raise RuntimeError(self._why_closed)
        # One rank on one thread does work in a fork. OpenMP's threads do not survive it.
        if os.getpid() != self._pid and (self.ranks.size > 1 or torch.get_num_threads() > 1):
            raise RuntimeError(f"the ranks belong to process {self._pid}, not to this fork of it")
        if self.ranks.is_within_call():
            raise ValueError(
                "a model cannot be called from within one of its own calls, "
                "as from its loss function or a signal handler"
            )

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Have the ranks alone. The engine pauses for it. A thread that has the turn may take it again."""
        self.require_usable()
        if self._holder == threading.get_ident():
            yield
            return
        with self._taking(object()):
            self.require_usable()
            yield

    def call(self, function: Callable[..., Any], *args: Any, interruptible: bool = False) -> Any:
        """Run `function(runtime, *args)` on every rank, between the engine's steps, for rank 0's result.

        An `interruptible` call changes nothing, so on a lone rank even the first Ctrl-C ends it at once.
        """
        presses = 1 if interruptible and self.ranks.size == 1 else _INSISTING
        with HeldSignals(), self.turn():
            return self._invoke(presses, function, *args)

    def add(self, requests: Sequence[TrackedRequest], background: bool = False) -> None:
        """Give requests to the engine. They advance during any `wait`, or at once in the `background`."""
        self.require_usable()
        tracker, sent = self.tracker, [tracked.request for tracked in requests]
        if self.ranks.has_other_callers and not background:
            self.call(
                _agree, [(own.prompt, own.max_tokens, own.sampling, own.stop_ids, own.stream) for own in sent]
            )
        # Under the lock, so that no report comes before its request is known, nor an abort before its mail.
        with HeldSignals(), self._changed:
            self.require_usable()
            if background and len(tracker.submitted) >= self.max_requests:
                raise QueueFull(
                    f"{self.max_requests} submitted requests are unfinished, which is the limit; "
                    "wait for some, or load with a higher max_requests"
                )
            if self.pauses_for_requests:
                self._pause()
            self.ranks.send(self.key, Submit(sent))
            tracker.unfinished.update((tracked.request.id, tracked) for tracked in requests)
            if background:
                tracker.submitted.update(request.id for request in sent)
                self._start_background()

    def abort(self, numbers: Iterable[int]) -> bool:
        """Whether any of them was unfinished."""
        with HeldSignals(), self._changed:
            if found := self.tracker.abort(numbers):
                self.ranks.send(self.key, Abort(found))
                self._changed.notify_all()
        return bool(found)

    def wait(self, until: Callable[[], object], on_report: Callable[[], object] = lambda: None) -> None:
        """Return once `until()` holds, and meanwhile run the engine whenever no other thread does."""
        while not until():  # closing fails the requests, and so ends this too
            self.require_usable()
            with HeldSignals() as signals:
                with self._changed:
                    if run_engine in self._turns:
                        self._changed.wait_for(
                            lambda: until() or run_engine not in self._turns, _TICK_SECONDS
                        )
                        on_report()
                        continue
                    self._turns.append(run_engine)
                with self._taking(run_engine):
                    self._run_engine(lambda: signals.pending or until(), on_report)  # noqa: B023

    def close(self, free: Callable[[], object], reason: str = "the model is closed") -> None:
        """Fail the unfinished requests, and call `free` once the engine has stopped."""
        with HeldSignals():
            with self._changed:
                if self.closed:
                    return
                self._why_closed = reason
                self.closed = True
                self._fail(RuntimeError("the model was closed before the request ended"))
                self._pause()
                # Only the engine is sure to return soon. Any other call ends when its ranks are freed.
                if os.getpid() == self._pid and not self.ranks.is_within_call():
                    self._changed.wait_for(
                        lambda: not self._turns or self._turns[0] is not run_engine, _CLOSE_SECONDS
                    )
            free()

    def _invoke(
        self, presses: int, function: Callable[..., Any], *args: Any, on_note: OnNote | None = None
    ) -> Any:
        """The call itself, which Ctrl-C ends once it has been pressed `presses` times."""
        if self.ranks.size == 1:
            return self.ranks.call(
                models.invoke, self.key, _interruptibly, presses, function, *args, on_note=on_note
            )
        # This ends only the wait. The ranks then finish their call, or are closed.
        with Interruptible(presses):
            return self.ranks.call(models.invoke, self.key, function, *args, on_note=on_note)

    @contextmanager
    def _taking(self, turn: object) -> Iterator[None]:
        try:
            with self._changed:
                if turn not in self._turns:
                    self._turns.append(turn)
                    self._pause()
            while not self._has_come(turn):
                with Interruptible(_INSISTING):
                    pass  # no lock is held here, so this is where Ctrl-C may end the wait
            self._holder = threading.get_ident()
            yield
        finally:
            with self._changed:
                if self._turns[0] is turn:
                    self._holder = None
                self._turns.remove(turn)
                self._changed.notify_all()

    def _has_come(self, turn: object) -> bool:
        """Waits a moment for it."""
        with self._changed:
            return self._changed.wait_for(lambda: self._turns[0] is turn, _TICK_SECONDS)

    def _pause(self) -> None:
        if self._engine_runs:
            self._engine_runs = False
            self.ranks.send(self.key, Pause())

    def _run_engine(self, until: Callable[[], object], on_report: Callable[[], object]) -> None:
        def receive(reports: list[Report]) -> None:
            with HeldSignals(), self._changed:
                if stopped := self.tracker.take(reports):
                    self.ranks.send(self.key, Abort(stopped))
                self.drop_abandoned()
                if until():
                    self._pause()
                self._changed.notify_all()
            on_report()

        with self._changed:
            if self.closed:
                return
            self.drop_abandoned()
            self._engine_runs = len(self._turns) == 1
            self.ranks.send(self.key, Pause(not self._engine_runs))
        try:
            self._invoke(_INSISTING, run_engine, self.key, on_note=receive)
        except BaseException as error:
            # Reports may have been lost, so no request can be trusted to be whole.
            self._fail(error if isinstance(error, Exception) else RuntimeError("the engine was interrupted"))
            raise
        finally:
            self._engine_runs = False

    def drop_abandoned(self) -> None:
        if not self.abandoned:
            return
        with HeldSignals(), self._changed:
            while self.abandoned:
                self.abort([self.abandoned.popleft()])

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            if failed := self.tracker.fail(error):
                self.ranks.send(self.key, Abort(failed))
            self._changed.notify_all()

    def _start_background(self) -> None:
        self._changed.notify_all()
        if self._background is None or not self._background.is_alive():
            self._background = threading.Thread(target=self._serve_submitted, name="zoo-engine", daemon=True)
            self._background.start()

    def _serve_submitted(self) -> None:
        thread, submitted = threading.current_thread(), self.tracker.submitted

        def stop() -> None:
            # A thread that is killed within a kernel would take the interpreter's exit down with it.
            with self._changed:
                self.abort(list(submitted))
                self._background = None
                self._changed.notify_all()
            thread.join(_CLOSE_SECONDS)

        atexit.register(stop)
        while True:
            with suppress(Exception):  # each request holds its own error
                self.wait(lambda: not submitted)
            with self._changed:
                self._changed.wait_for(
                    lambda: submitted or self.closed or not self._background, _LINGER_SECONDS
                )
                if not submitted:
                    self._background = None
                    break
        atexit.unregister(stop)


def _interruptibly(runtime: Runtime, presses: int, function: Callable[..., Any], *args: Any) -> Any:
    with Interruptible(presses):
        return function(runtime, *args)


def _agree(runtime: object, requests: object) -> None:
    """Launched ranks compare their calls' arguments, which is all that this one is for."""
