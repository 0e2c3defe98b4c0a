"""Calls that run in a thread of their own, so that the caller stays free for notes, faults and Ctrl-C."""

import os
import queue
import threading
import time
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from parallel.launch.faults import Fault
from parallel.launch.ranks import Caller, OnNote, Ranks

_INTERRUPT_SECONDS = 3.0
_JOIN_SECONDS = 3.0
_warned: dict[Any, Any] = {}


class Call(Caller):
    """One call in flight. Its first outcome stands, from whichever thread."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function, self.args = function, args
        self.thread = threading.get_ident()  # the caller's
        self.unwanted = False
        self.shared_notes: list[Any] | None = None  # if a list, it collects those for the other callers
        self.warnings: list[tuple[str, type[Warning], str, int]] = []
        self.outcome: tuple[Any, BaseException | None] | None = None
        self._notes: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()

    def notify(self, payload: Any, to_all: bool = False) -> None:
        if to_all and self.shared_notes is not None:
            self.shared_notes.append(payload)
        self._notes.put((payload,))

    def interrupted(self) -> bool:
        return self.unwanted

    def finish(self, value: Any = None, error: BaseException | None = None) -> None:
        self.outcome = self.outcome or (value, error)
        self._notes.put(())

    def wait(self, on_note: OnNote | None = None, seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while (self.outcome is None or not self._notes.empty()) and time.monotonic() < deadline:
            try:
                note = self._notes.get(timeout=0.1)
            except queue.Empty:
                continue
            if note and on_note:
                on_note(*note)


class Executor(ABC):
    """What stands behind a `Supervised`. It never refers to that, which can so be garbage collected."""

    def __init__(self) -> None:
        self.current: Call | None = None
        self._owner = os.getpid()
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="zoo-calls", daemon=True)
        self._thread.start()

    def submit(self, call: Call) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError(f"the ranks belong to process {self._owner}, not to this fork of it")
        self.current = call
        self._calls.put(call)

    def runs_on_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        if call := self.current:
            call.finish(error=RuntimeError("the ranks were closed during the call"))
        self._calls.put(None)
        self._halt()
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)
            if self._thread.is_alive():
                return  # it is stuck in the call, and may yet touch what would be freed
        self._free()

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                call.finish(self._run(call))
            except BaseException as error:
                call.finish(error=error)
            del call

    @abstractmethod
    def _run(self, call: Call) -> Any:
        """Rank 0's result. A `Fault` ends the ranks, and any other exception leaves them in step."""

    @abstractmethod
    def _halt(self) -> None:
        """Make `_run` return, if it is running."""

    @abstractmethod
    def _free(self) -> None: ...


class Supervised(Ranks):
    def __init__(self, executor: Executor) -> None:
        super().__init__()
        self._executor = executor
        self._finalizer = weakref.finalize(self, executor.close)

    def is_within_call(self) -> bool:
        call = self._executor.current
        # The waiting thread runs `on_note` and signal handlers, and a call from those would wait for itself.
        is_waiting = call is not None and call.outcome is None and call.thread == threading.get_ident()
        return is_waiting or self._executor.runs_on_this_thread()

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], on_note: OnNote | None) -> Any:
        call = Call(function, args)
        try:
            self._executor.submit(call)
            call.wait(on_note)
        except BaseException as error:  # from a signal handler, or a failure of `on_note`
            if self._executor.current is call:
                self._abandon(call, float("inf") if isinstance(error, Exception) else _INTERRUPT_SECONDS)
            raise
        finally:
            self._executor.current = None
            if call.outcome and isinstance(call.outcome[1], Fault):
                self._end(f"the ranks were closed after {call.outcome[1]}")
        assert call.outcome is not None
        for warning in call.warnings:
            warnings.warn_explicit(*warning, registry=_warned)
        value, failure = call.outcome
        if failure is not None:
            raise failure
        return value

    def _abandon(self, call: Call, seconds: float) -> None:
        call.unwanted = True
        with suppress(KeyboardInterrupt):  # a second Ctrl-C only cuts the wait short
            call.wait(seconds=seconds)
        if call.outcome is None:
            self._end("the ranks were closed, as an interrupted call did not return in time")

    def _release(self) -> None:
        self._finalizer()
