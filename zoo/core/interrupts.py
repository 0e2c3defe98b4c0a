"""Holds signal handlers back, so that they run between changes of state and never within one.

Python runs a handler on the main thread, between any two instructions, and the handler may raise or call the
model. So every handler is held back while a model works, and runs afterwards.
"""

# `signal` wraps the functions of `_signal` to give enums, which makes a pass over all signals twenty times
# as slow.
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
    """The signals that have arrived since the outermost `HeldSignals` began."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        # The call of each signal's handler. A repeated signal counts once, as it does in the system.
        self.pending: dict[int, Callable[[], object]] = {}
        self.ctrl_c_count = 0
        self.ctrl_c_limit = math.inf  # at this many presses, Ctrl-C is no longer held back

    def set_ctrl_c_limit(self, presses: float) -> None:
        self.ctrl_c_limit = presses
        self.handle_ctrl_c_if_due()

    def handle_ctrl_c_if_due(self) -> None:
        limit = self.ctrl_c_limit
        if self.ctrl_c_count < limit:
            return
        # If the handler raises, the cleanup that follows must not be interrupted in its turn.
        self.ctrl_c_limit = math.inf
        self.ctrl_c_count = 0
        if handle := self.pending.pop(signal.SIGINT, None):
            handle()
        self.ctrl_c_limit = limit


_hold: _Hold | None = None


def _current_hold() -> _Hold | None:
    """The open hold, if any. A forked process ignores its parent's, which would never end there."""
    hold = _hold
    return hold if hold is not None and hold.pid == os.getpid() else None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _DeferringHandler:
    """Takes a handler's place, and notes its signals in the hold.

    Outside a hold it passes signals on at once, so one that is left installed does no harm.
    """

    def __init__(self, handler: Handler) -> None:
        self.handler: Handler = handler.handler if isinstance(handler, _DeferringHandler) else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        hold = _current_hold()
        if hold is None:
            self.handler(number, frame)
            return
        hold.pending[number] = partial(self.handler, number, frame)
        if number == signal.SIGINT:
            hold.ctrl_c_count += 1
            hold.handle_ctrl_c_if_due()


class HeldSignals:
    """No Python signal handler runs within the block. They run when the outermost such block ends."""

    _hold: _Hold | None = None
    _deferring_handlers: dict[int, _DeferringHandler] | None = None  # only the outermost block has them

    def __enter__(self) -> Self:
        global _hold
        if not _is_main_thread():
            return self
        self._hold = _current_hold()
        if self._hold is not None:
            # An inner block holds Ctrl-C back even within `Interruptible`.
            self._outer_ctrl_c_limit = self._hold.ctrl_c_limit
            self._hold.ctrl_c_limit = math.inf
            return self
        self._deferring_handlers = {}
        for number in _SIGNALS:
            handler = _signal.getsignal(number)
            if callable(handler):
                self._deferring_handlers[number] = _DeferringHandler(handler)
                _signal.signal(number, self._deferring_handlers[number])
        # This comes last, so that a handler either raises before the block or waits for its end.
        self._hold = _Hold()
        _hold = self._hold
        return self

    @property
    def pending(self) -> bool:
        """Whether a handler is waiting, so that long work should pause."""
        return self._hold is not None and bool(self._hold.pending)

    def __exit__(self, *exception: object) -> None:
        global _hold
        if self._hold is None:
            return
        if self._deferring_handlers is None:
            self._hold.set_ctrl_c_limit(self._outer_ctrl_c_limit)
            return
        try:
            _hold = None
            for number, deferring in self._deferring_handlers.items():
                if _signal.getsignal(number) is deferring:  # the user's code may have set another
                    _signal.signal(number, deferring.handler)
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
            self._hold.set_ctrl_c_limit(self._presses)

    def __exit__(self, *exception: object) -> None:
        if self._hold is not None:
            self._hold.ctrl_c_limit = math.inf


def _run_all(handlers: list[Callable[[], object]]) -> None:
    """Run the handlers in order, each of them even if an earlier one raises."""
    with ExitStack() as stack:
        for handle in reversed(handlers):
            stack.callback(handle)
