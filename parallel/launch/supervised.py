"""What workers and launched ranks have in common: each call runs in a thread of its own.

That leaves the caller's thread free to handle rank 0's notes, a fault of any rank, and Ctrl-C.
"""

import math
import os
import queue
import threading
import time
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from parallel.launch.faults import Fault
from parallel.launch.ranks import Caller, OnNote, Ranks

_INTERRUPT_SECONDS = 3.0  # for a call to return after Ctrl-C, before the ranks are closed
_JOIN_SECONDS = 3.0
_POLL_SECONDS = 0.1
_WAKE_UP = object()  # stands in a call's queue of notes only to end a wait
_warning_registry: dict[Any, Any] = {}  # in which Python notes the ranks' warnings that it has shown


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None


class Call(Caller):
    """One call in flight. Any thread may finish it, and the first outcome stands."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function = function
        self.args = args
        self.calling_thread = threading.get_ident()
        self.is_interrupted = False
        self.outcome: Outcome | None = None
        self.warnings: list[tuple[str, type[Warning], str, int]] = []  # arguments of `warn_explicit`
        # When several programs make the call, this keeps the notes that the other programs get at its end.
        self.shared_notes: list[Any] | None = None
        self._notes: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def notify(self, payload: Any, to_all: bool = False) -> None:
        if to_all and self.shared_notes is not None:
            self.shared_notes.append(payload)
        self._notes.put(payload)

    def interrupted(self) -> bool:
        return self.is_interrupted

    def finish(self, value: Any = None, error: BaseException | None = None) -> None:
        # The outcome is made first. A call between the check and the store would let another thread in.
        outcome = Outcome(value, error)
        if self.outcome is None:
            self.outcome = outcome
        self._notes.put(_WAKE_UP)

    def wait(self, on_note: OnNote | None = None, seconds: float = math.inf) -> None:
        """Pass the notes to `on_note`, until the call has finished and none is left or `seconds` are over."""
        deadline = time.monotonic() + seconds
        while (self.outcome is None or not self._notes.empty()) and time.monotonic() < deadline:
            try:
                note = self._notes.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if note is not _WAKE_UP and on_note is not None:
                on_note(note)


class Executor(ABC):
    """The thread that runs the calls of a `Supervised`, and the resources that those calls use.

    An executor never refers to its `Supervised`. So that can be garbage collected, which closes the executor.
    """

    def __init__(self) -> None:
        self.current_call: Call | None = None
        self._owner_pid = os.getpid()
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()  # None ends the thread
        self._thread = threading.Thread(target=self._serve, name="zoo-calls", daemon=True)
        self._thread.start()

    def submit(self, call: Call) -> None:
        if os.getpid() != self._owner_pid:
            raise RuntimeError(f"the ranks belong to process {self._owner_pid}, not to this fork of it")
        self.current_call = call
        self._calls.put(call)

    def runs_on_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def close(self) -> None:
        if os.getpid() != self._owner_pid:
            return  # a fork of the caller must leave the caller's ranks alone
        call = self.current_call
        if call is not None:
            call.finish(error=RuntimeError("the ranks were closed during the call"))
        self._calls.put(None)
        self._halt()
        if not self.runs_on_this_thread():
            self._thread.join(_JOIN_SECONDS)
            if self._thread.is_alive():
                return  # the thread is stuck in its call, and may yet touch what `_free` would release
        self._free()

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                call.finish(self._run(call))
            except BaseException as error:
                call.finish(error=error)
            del call  # or its arguments and result would live until the next call

    @abstractmethod
    def _run(self, call: Call) -> Any:
        """Return rank 0's result. A `Fault` ends the ranks. Any other error must leave them in step."""

    @abstractmethod
    def _halt(self) -> None:
        """Make `_run` return, if it is running."""

    @abstractmethod
    def _free(self) -> None:
        """Release the resources, once no call is running."""


class Supervised(Ranks):
    """Ranks whose calls an `Executor` runs while the calling thread waits."""

    def __init__(self, executor: Executor) -> None:
        super().__init__()
        self._executor = executor
        self._finalizer = weakref.finalize(self, executor.close)

    def is_within_call(self) -> bool:
        if self._executor.runs_on_this_thread():
            return True
        # The waiting thread runs `on_note` and signal handlers, and a call from those would wait for itself.
        call = self._executor.current_call
        return call is not None and call.outcome is None and call.calling_thread == threading.get_ident()

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], on_note: OnNote | None) -> Any:
        call = Call(function, args)
        try:
            self._executor.submit(call)
            call.wait(on_note)
        except BaseException as error:  # from a signal handler, or from `on_note`
            if self._executor.current_call is call:
                # After an ordinary error the call may take its time, but Ctrl-C and SystemExit must act soon.
                seconds = math.inf if isinstance(error, Exception) else _INTERRUPT_SECONDS
                self._interrupt(call, seconds)
            raise
        finally:
            self._executor.current_call = None
            if call.outcome is not None and isinstance(call.outcome.error, Fault):
                self._end(f"the ranks were closed after {call.outcome.error}")
        assert call.outcome is not None
        for warning in call.warnings:
            warnings.warn_explicit(*warning, registry=_warning_registry)
        if call.outcome.error is not None:
            raise call.outcome.error
        return call.outcome.value

    def _interrupt(self, call: Call, seconds: float) -> None:
        """Ask the call to return, and close the ranks if it has not done so within `seconds`."""
        call.is_interrupted = True
        with suppress(KeyboardInterrupt):  # a second Ctrl-C only cuts the wait short
            call.wait(seconds=seconds)
        if call.outcome is None:
            self._end("the ranks were closed, as an interrupted call did not return in time")

    def _release(self) -> None:
        self._finalizer()
