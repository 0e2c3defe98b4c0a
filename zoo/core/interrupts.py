"""Signal handlers run between changes of state, not within one.

Python runs a handler on the main thread, between any two instructions, and the handler may raise or call the
model. So every handler is held back while a model works, and runs afterwards.
"""

# `signal` wraps these functions to give enums, which makes a look at every signal twenty times as slow.
import _signal
import math
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Self

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = [int(number) for number in signal.valid_signals()]


class _Hold:
    """What has arrived since the outermost `HeldSignals` began."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.pending: dict[int, Callable[[], object]] = {}  # repeats count once, as they do in the system
        self.presses = 0  # of Ctrl-C
        self.patience = math.inf  # the number of presses at which Ctrl-C no longer waits

    def set_patience(self, presses: float) -> None:
        self.patience = presses
        self.yield_to_ctrl_c()

    def yield_to_ctrl_c(self) -> None:
        patience = self.patience
        if self.presses < patience:
            return
        # If the handler raises, the cleanup that follows must not be interrupted in its turn.
        self.patience = math.inf
        self.presses = 0
        if handle := self.pending.pop(signal.SIGINT, None):
            handle()
        self.patience = patience


_hold: _Hold | None = None


def _current_hold() -> _Hold | None:
    """A fork does not inherit its parent's, which would never end there."""
    hold = _hold
    return hold if hold is not None and hold.pid == os.getpid() else None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _StandIn:
    """Takes a handler's place. Outside a hold it passes signals on, so one left behind does no harm."""

    def __init__(self, handler: Handler) -> None:
        self.handler: Handler = handler.handler if isinstance(handler, _StandIn) else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        hold = _current_hold()
        if hold is None:
            self.handler(number, frame)
            return
        hold.pending[number] = partial(self.handler, number, frame)
        if number == signal.SIGINT:
            hold.presses += 1
            hold.yield_to_ctrl_c()


class HeldSignals:
    """No Python signal handler runs within the block. They run when the outermost such block ends."""

    _hold: _Hold | None = None
    _stand_ins: dict[int, _StandIn] | None = None  # only the outermost block has them

    def __enter__(self) -> Self:
        global _hold
        if not _is_main_thread():
            return self
        self._hold = _current_hold()
        if self._hold is not None:
            self._outer_patience = self._hold.patience
            self._hold.patience = math.inf
            return self
        self._stand_ins = {}
        for number in _SIGNALS:
            if callable(handler := _signal.getsignal(number)):
                self._stand_ins[number] = _StandIn(handler)
                _signal.signal(number, self._stand_ins[number])
        # This comes last, so that a handler either raises before the block or waits for its end.
        self._hold = _hold = _Hold()
        return self

    @property
    def pending(self) -> bool:
        """Whether a handler is waiting, so that long work should pause."""
        return self._hold is not None and bool(self._hold.pending)

    def __exit__(self, *exception: object) -> None:
        global _hold
        if self._hold is None:
            return
        if self._stand_ins is None:
            self._hold.set_patience(self._outer_patience)
            return
        try:
            _hold = None
            for number, stand_in in self._stand_ins.items():
                if _signal.getsignal(number) is stand_in:  # a loss function may have set another
                    _signal.signal(number, stand_in.handler)
        finally:
            if self._hold.pending:
                _run_all(list(self._hold.pending.values()))


class Interruptible:
    """Within `HeldSignals`, a block that Ctrl-C ends at once, when it has been pressed `presses` times."""

    def __init__(self, presses: int) -> None:
        self._presses = presses
        self._hold = _current_hold() if _is_main_thread() else None

    def __enter__(self) -> None:
        if self._hold is not None:
            self._hold.set_patience(self._presses)

    def __exit__(self, *exception: object) -> None:
        if self._hold is not None:
            self._hold.patience = math.inf


def _run_all(handlers: list[Callable[[], object]]) -> None:
    """In order, and each even if an earlier one raises."""
    with ExitStack() as stack:
        for handle in reversed(handlers):
            stack.callback(handle)
