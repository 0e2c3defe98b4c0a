"""The caller's connection to a model's ranks, which every thread shares.

The ranks run one call at a time, and threads take turns. One kind of call runs the engine, for all requests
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
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch

from parallel.launch import Ranks
from parallel.launch.ranks import OnNote
from zoo.client.generation.tracker import TrackedRequest, Tracker
from zoo.client.progress import progress_bar
from zoo.client.vocabulary import allow_zoo
from zoo.core.interrupts import HeldSignals, Interruptible
from zoo.engine.request import Abort, EngineRequest, Pause, Report, Submit
from zoo.rank import models
from zoo.rank.generation import run_engine
from zoo.rank.idle import do_nothing
from zoo.rank.runtime import Runtime

_LINGER_SECONDS = 2.0  # for which the background thread waits for the next request
_TICK_SECONDS = 0.1  # between two looks for a signal
_PRESSES_TO_INSIST = 2  # presses of Ctrl-C that end a call at once
_CLOSE_SECONDS = 30.0  # for a step to end, after which closing ends the ranks under it
_ENGINE_TURN = object()  # stands in the queue of turns for the call that runs the engine

allow_zoo()  # already now, since the ranks exchange messages as they load, before there is a client


class QueueFull(ValueError):
    """`submit` was called while `max_requests` were unfinished."""


class Client:
    """The ranks keep the model under `key`. If the client `owns_ranks`, closing it ends them too."""

    def __init__(
        self, ranks: Ranks, key: int, *, owns_ranks: bool, max_requests: int, shows_progress: bool | None
    ) -> None:
        self.ranks = ranks
        self.key = key
        self.tracker = Tracker()
        self.ids = itertools.count()  # for calls, requests and adapters
        self.is_closed = False
        # The ids of requests whose stream was dropped. The garbage collector adds them, so it has no lock.
        self.abandoned: deque[int] = deque()
        # True once the program has `module`, since the engine looks for edits to that only as it starts.
        self.pauses_for_requests = False

        self._owns_ranks = owns_ranks
        self._max_requests = max_requests
        self._shows_progress = shows_progress
        self._pid = os.getpid()
        self._why_closed = ""
        self._changed = threading.Condition(self.tracker.lock)
        self._turns: deque[object] = deque()  # the first is the turn that is being taken
        self._thread_with_turn: int | None = None
        self._is_engine_running = False  # and has not been asked to pause
        self._background: threading.Thread | None = None

    @property
    def is_first_caller(self) -> bool:
        """Under torchrun every rank makes each call, and only the first should print or write."""
        return self.ranks.local is None or self.ranks.local.index == 0

    @property
    def local_runtime(self) -> Runtime | None:
        """This process's part of the model, if the caller is itself a rank."""
        return self.ranks.local.state[self.key] if self.ranks.local else None

    def progress(self, label: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        return progress_bar(label, total, self.is_first_caller and self._shows_progress)

    def require_open(self) -> None:
        if self.is_closed:
            raise RuntimeError(self._why_closed)

    def require_usable(self) -> None:
        """Refuse a call that this thread of this process cannot make now."""
        self.require_open()
        # A lone rank on one thread still works in a fork. Workers and OpenMP's threads do not.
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
        if self._thread_with_turn == threading.get_ident():
            yield
            return
        with self._taking(object()):
            self.require_usable()
            yield

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Neither another thread's call nor a signal handler comes between the calls in the block."""
        with HeldSignals(), self.turn():
            yield

    def call(self, function: Callable[..., Any], *args: Any, interruptible: bool = False) -> Any:
        """Run `function(runtime, *args)` on every rank, between the engine's steps, for rank 0's result.

        An `interruptible` call changes nothing, so on a lone rank even the first Ctrl-C ends it at once.
        """
        presses = 1 if interruptible and self.ranks.size == 1 else _PRESSES_TO_INSIST
        with self.uninterrupted():
            return self._invoke(presses, function, *args)

    def add(self, requests: Sequence[TrackedRequest], background: bool = False) -> None:
        """Give requests to the engine. They advance during any `wait`, or at once in the `background`."""
        self.require_usable()
        tracker = self.tracker
        sent = [tracked.request for tracked in requests]
        if self.ranks.has_other_callers and not background:
            self.call(do_nothing, [_as_asked(request) for request in sent])  # which the ranks compare
        # Under the lock, so that neither a report nor an abort of a request can overtake the request itself.
        with HeldSignals(), self._changed:
            self.require_usable()
            if background and len(tracker.submitted) >= self._max_requests:
                raise QueueFull(
                    f"{self._max_requests} submitted requests are unfinished, which is the limit; "
                    "wait for some, or load with a higher max_requests"
                )
            if self.pauses_for_requests:
                self._pause_engine()
            self.ranks.send(self.key, Submit(sent))
            tracker.unfinished.update((tracked.request.id, tracked) for tracked in requests)
            if background:
                tracker.submitted.update(request.id for request in sent)
                self._start_background()

    def abort(self, request_ids: Iterable[int]) -> bool:
        """End the requests. Returns whether any of them was unfinished."""
        with HeldSignals(), self._changed:
            aborted = self.tracker.abort(request_ids)
            if aborted:
                self.ranks.send(self.key, Abort(aborted))
                self._changed.notify_all()
        return bool(aborted)

    def abort_abandoned(self) -> None:
        if not self.abandoned:
            return
        with HeldSignals(), self._changed:
            while self.abandoned:
                self.abort([self.abandoned.popleft()])

    def wait(self, until: Callable[[], object], on_report: Callable[[], object] = lambda: None) -> None:
        """Return once `until()` holds, and meanwhile run the engine whenever no other thread does."""
        while not until():  # closing the model fails its requests, and so ends this loop too
            self.require_usable()
            with HeldSignals() as signals:
                with self._changed:
                    if _ENGINE_TURN in self._turns:  # another thread runs the engine, or is about to
                        self._changed.wait_for(
                            lambda: until() or _ENGINE_TURN not in self._turns, _TICK_SECONDS
                        )
                        on_report()
                        continue
                    self._turns.append(_ENGINE_TURN)
                with self._taking(_ENGINE_TURN):
                    self._run_engine(lambda: signals.pending or until(), on_report)  # noqa: B023

    def close(self, reason: str = "the model is closed") -> None:
        """Fail the unfinished requests, and free the model once the engine has stopped."""
        with HeldSignals():
            with self._changed:
                if self.is_closed:
                    return
                self._why_closed = reason
                self.is_closed = True
                self._fail_requests(RuntimeError("the model was closed before the request ended"))
                self._pause_engine()
                # Only the engine is sure to return soon. Any other call ends when its ranks are freed.
                if os.getpid() == self._pid and not self.ranks.is_within_call():
                    self._changed.wait_for(lambda: not self._is_turn_of(_ENGINE_TURN), _CLOSE_SECONDS)
            self._free()

    def _free(self) -> None:
        if self._owns_ranks:
            self.ranks.close()
            if self.ranks.local:
                self.ranks.local.state.clear()
        elif not self.ranks.ended:
            self.ranks.call(models.stop, self.key)

    def _invoke(
        self, presses: int, function: Callable[..., Any], *args: Any, on_note: OnNote | None = None
    ) -> Any:
        """The call itself, which Ctrl-C ends once it has been pressed `presses` times."""
        if self.ranks.size == 1:
            return self.ranks.call(
                models.invoke, self.key, _run_interruptibly, presses, function, *args, on_note=on_note
            )
        # Here Ctrl-C ends only the wait. The ranks then finish their call, or are closed.
        with Interruptible(presses):
            return self.ranks.call(models.invoke, self.key, function, *args, on_note=on_note)

    @contextmanager
    def _taking(self, turn: object) -> Iterator[None]:
        """Join the queue of turns unless `turn` is in it, wait to come first, and leave after the block."""
        try:
            with self._changed:
                if turn not in self._turns:
                    self._turns.append(turn)
                    self._pause_engine()
            while not self._wait_a_tick_for(turn):
                with Interruptible(_PRESSES_TO_INSIST):
                    pass  # no lock is held here, so this is where Ctrl-C may end the wait
            self._thread_with_turn = threading.get_ident()
            yield
        finally:
            with self._changed:
                if self._is_turn_of(turn):
                    self._thread_with_turn = None
                self._turns.remove(turn)
                self._changed.notify_all()

    def _is_turn_of(self, turn: object) -> bool:
        return bool(self._turns) and self._turns[0] is turn

    def _wait_a_tick_for(self, turn: object) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._is_turn_of(turn), _TICK_SECONDS)

    def _pause_engine(self) -> None:
        if self._is_engine_running:
            self._is_engine_running = False
            self.ranks.send(self.key, Pause())

    def _run_engine(self, until: Callable[[], object], on_report: Callable[[], object]) -> None:
        def receive(reports: list[Report]) -> None:
            with HeldSignals(), self._changed:
                if stopped := self.tracker.apply(reports):
                    self.ranks.send(self.key, Abort(stopped))
                self.abort_abandoned()
                if until():
                    self._pause_engine()
                self._changed.notify_all()
            on_report()

        with self._changed:
            if self.is_closed:
                return
            self.abort_abandoned()
            # If another call waits already, the engine takes one step and pauses.
            is_another_waiting = len(self._turns) > 1
            self._is_engine_running = not is_another_waiting
            self.ranks.send(self.key, Pause(is_another_waiting))
        try:
            self._invoke(_PRESSES_TO_INSIST, run_engine, self.key, on_note=receive)
        except BaseException as error:
            # Reports may have been lost, so no request can be trusted to be whole.
            cause = error if isinstance(error, Exception) else RuntimeError("the engine was interrupted")
            self._fail_requests(cause)
            raise
        finally:
            self._is_engine_running = False

    def _fail_requests(self, error: BaseException) -> None:
        with self._changed:
            if failed := self.tracker.fail(error):
                self.ranks.send(self.key, Abort(failed))
            self._changed.notify_all()

    def _start_background(self) -> None:
        self._changed.notify_all()
        if self._background is None or not self._background.is_alive():
            self._background = threading.Thread(target=self._run_submitted, name="zoo-engine", daemon=True)
            self._background.start()

    def _run_submitted(self) -> None:
        """The background thread: runs the engine for submitted requests, until none has come for a while."""
        thread = threading.current_thread()
        submitted = self.tracker.submitted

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
                    lambda: submitted or self.is_closed or not self._background, _LINGER_SECONDS
                )
                if not submitted:
                    self._background = None
                    break
        atexit.unregister(stop)


def _run_interruptibly(runtime: Runtime, presses: int, function: Callable[..., Any], *args: Any) -> Any:
    with Interruptible(presses):
        return function(runtime, *args)


def _as_asked(request: EngineRequest) -> tuple:
    """What the caller chose of a request, without the ids that each process counts for itself."""
    return request.prompt, request.max_tokens, request.sampling, request.stop_ids, request.noise_name
