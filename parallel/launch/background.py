"""Work that all ranks go on with between and during calls, each in a thread."""

import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import TYPE_CHECKING

from parallel.launch.faults import Fault

if TYPE_CHECKING:
    from parallel.communicator import Communicator
    from parallel.transport.transport import Transport


class Background:
    """Runs one job at a time. Its messages have links of their own, so they never mix with those of calls."""

    def __init__(self, transport: "Transport | None") -> None:
        # Tells the other ranks of a fault in a job, and returns the first cause.
        self.report: Callable[[Fault], Fault] = lambda fault: fault
        self._transport = transport
        self._thread: threading.Thread | None = None
        self._ending: futures.Future[None] | None = None  # of the latest job

    @property
    def is_busy(self) -> bool:
        return self._ending is not None and not self._ending.done()

    def start(self, job: Callable[["Communicator"], None]) -> futures.Future[None]:
        """Every rank calls this at once. `job` gets a communicator of all ranks, for the host's memory.

        The future has the error of a `Refusal`. Among several ranks, any other failure becomes a `Fault`.
        """
        from parallel.communicator import Communicator

        self.wait()
        world = Communicator() if self._transport is None else self._transport.background
        ending: futures.Future[None] = futures.Future()
        self._ending = ending
        self._thread = threading.Thread(
            target=self._run, args=[job, world, ending], name="zoo-job", daemon=True
        )
        self._thread.start()
        # The interpreter waits for the job to end or fail, but not for a thread that waits for a dead rank.
        threading.Thread(target=futures.wait, args=[[ending]], name="zoo-job-end", daemon=False).start()
        return ending

    def wait(self) -> None:
        # A fork has the future but not the thread that would end it.
        if self._ending is not None and self._thread is not None and self._thread.is_alive():
            futures.wait([self._ending])

    def fail(self, fault: Fault) -> None:
        """End the job's future. Its thread goes on until the transport is aborted."""
        if self._ending is not None:
            with suppress(futures.InvalidStateError):  # the first outcome stands
                self._ending.set_exception(fault)

    def join(self) -> None:
        """Wait until the job no longer uses the transport."""
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(
        self, job: Callable[["Communicator"], None], world: "Communicator", ending: futures.Future[None]
    ) -> None:
        from parallel.communicator import Refusal

        error: BaseException | None = None
        try:
            job(world)
        except Refusal as refusal:
            error = refusal.error
        except BaseException as failure:
            error = failure if world.size == 1 else self.report(Fault.raised(world.rank, failure))
        if self._transport is not None and not isinstance(error, Fault):
            self._transport.flush_background()
        with suppress(futures.InvalidStateError):
            if error is None:
                ending.set_result(None)
            else:
                ending.set_exception(error)
