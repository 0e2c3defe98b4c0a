"""The future of a save that the ranks write in the background."""

import os
import threading
import time
import warnings
import weakref
from concurrent import futures

from zoo.client.client import Client
from zoo.core.interrupts import Interruptible
from zoo.core.load_options import Name
from zoo.rank import saving

_SHORTEST_POLL_SECONDS = 0.005
_LONGEST_POLL_SECONDS = 1.0
_POLL_SHARE = (
    0.05  # of the time so far, so that a long save is asked about seldom and a short one is not late
)


class BackgroundSave(futures.Future[None]):
    """Follows the save that the `client`'s ranks have just begun. It cannot be cancelled.

    A failure that the program never asks for goes to the next save or `close`, or else into a warning.
    """

    def __init__(self, client: Client, folder: Name) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._client = client
        self._folder = folder
        self._pid = os.getpid()
        self._reminder: weakref.finalize | None = None  # alive while a failure is unseen
        runtime = client.local_runtime
        local_ending = saving.background_save(runtime) if runtime else None
        # It is no daemon, so the program does not exit, and end its workers, before the save has ended.
        threading.Thread(target=self._follow, args=[local_ending], name="zoo-save", daemon=False).start()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if self._reminder:
            self._reminder.detach()
        return error

    def take_unseen_failure(self) -> Exception | None:
        """Wait for the save to end. Returns its error, unless the program has seen that already."""
        # A fork has no thread that follows the save, and within a call that thread would never get its turn.
        if os.getpid() != self._pid or self._client.ranks.is_within_call():
            return None
        with Interruptible(presses=2):
            futures.wait([self])
        is_unseen = self._reminder is not None and self._reminder.alive
        error = self.exception()
        if not is_unseen or not isinstance(error, Exception):
            return None
        error.add_note(f"it was the save to {self._folder} with wait=False that failed")
        return error

    def _follow(self, local_ending: futures.Future[None] | None) -> None:
        try:
            error = self._poll_workers() if local_ending is None else local_ending.exception()
        except Exception as fault:
            error = fault
        if error is None:
            self.set_result(None)
            return
        if self._client.is_first_caller:  # under torchrun all ranks fail alike, and one report is enough
            message = f"the save to {self._folder} with wait=False failed: {error!r}"
            self._reminder = weakref.finalize(self, warnings.warn, message, RuntimeWarning)
        self.set_exception(error)

    def _poll_workers(self) -> BaseException | None:
        """Asking in calls also finds a worker that has died or stopped, as any call does."""
        start = time.monotonic()
        while True:
            pause = _POLL_SHARE * (time.monotonic() - start)
            time.sleep(min(max(pause, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS))
            has_ended, error = self._client.call(saving.background_outcome)
            if has_ended:
                return error
