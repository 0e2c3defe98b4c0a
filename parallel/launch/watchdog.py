"""Launched ranks have no supervisor, so they watch each other through their store."""

import json
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from parallel.launch.faults import Fault
from parallel.transport.transport import Transport

_SUSPICION_SECONDS = 3.0  # the timeout once a connection has been lost
_STORE_SECONDS = 1.0


class Watch:
    """Agrees with the other ranks on the first fault, and passes it to `on_fault`.

    One thread talks to the store. Another judges the silences, since a cut link blocks the first.
    """

    def __init__(self, transport: Transport, timeout: float, on_fault: Callable[[Fault], None]) -> None:
        self.fault: Fault | None = None
        self.calls = 0
        self.in_call = False
        self._transport, self._timeout, self._on_fault = transport, timeout, on_fault
        self._patience = timeout
        self._interval = min(timeout / 8, 0.25)
        # A connection of its own, which no wait of the program's can hold up.
        self._store = transport.store.clone()  # type: ignore[attr-defined]
        self._keys = [f"beat-{rank}" for rank in range(transport.size)]
        self._beats = [""] * transport.size
        self._silence = [0.0] * transport.size
        self._complaint: Fault | None = None
        self._overdue: tuple[float, Fault] | None = None
        self._settling = threading.Lock()
        self._settled, self._stopped = threading.Event(), threading.Event()
        for key in self._keys:
            self._store.compare_set(key, "", "0")
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._talk, self._judge)]
        for thread in self._threads:
            thread.start()

    def report(self, fault: Fault) -> Fault:
        """The first cause, which is `fault` unless another came before it."""
        self._complaint = self._complaint or fault
        if not self._settled.wait(_STORE_SECONDS + self._interval):
            self._settle(fault)
        return self.fault or fault

    def suspect(self) -> None:
        """A connection was lost. Wait a little, to learn whose heartbeat has stopped."""
        self._patience = min(self._timeout, _SUSPICION_SECONDS)
        self._settled.wait(self._patience + 2 * _STORE_SECONDS)

    def expect_end(self, seconds: float, otherwise: Fault) -> None:
        """Report `otherwise` unless the present call ends in time."""
        self._overdue = (time.monotonic() + seconds, otherwise)

    def begin_call(self) -> None:
        self._overdue = None
        self.calls += 1
        self.in_call = True

    def close(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(2 * _STORE_SECONDS)

    def _settle(self, fault: Fault) -> None:
        with self._settling:
            if self.fault is None:
                self.fault = fault
                self._settled.set()
                self._on_fault(fault)

    def _talk(self) -> None:
        mine, beat = self._keys[self._transport.rank], 0
        try:
            while not self._stopped.wait(self._interval):
                # Between calls the GPU is the program's, whose own captures a query could spoil.
                if self.in_call and self._transport.stall.tick(self._interval) >= self._timeout:
                    self._complaint = self._complaint or Fault.stuck(self._transport.rank, self._timeout)
                if complaint := self._complaint:
                    self._store.compare_set("fault", "", json.dumps([str(complaint), complaint.trace]))
                if self._store.check(["fault"]):
                    self._settle(Fault(*json.loads(self._store.get("fault"))))
                    time.sleep(2 * self._interval)  # the store may end with this process: let the others read
                    return
                self._store.set(mine, str(beat := beat + 1))
                for rank, latest in enumerate(map(bytes.decode, self._store.multi_get(self._keys))):
                    if latest != self._beats[rank]:
                        self._beats[rank], self._silence[rank] = latest, 0.0
            self._store.set(mine, f"closed {self.calls - self.in_call}")
        except RuntimeError:
            self._silence[self._transport.rank] = math.inf

    def _judge(self) -> None:
        # Counting ticks leaves out the time that this process spent suspended.
        while not self._stopped.wait(self._interval) and self.fault is None:
            for rank in range(self._transport.size):
                self._silence[rank] += self._interval
            if self.in_call and (fault := self._diagnose()):
                self.report(fault)

    def _diagnose(self) -> Fault | None:
        transport = self._transport
        if self._silence[transport.rank] > self._patience:
            return Fault(
                "the host of the program's rank 0, which keeps the store, did not respond or has gone"
            )
        for rank, (beat, silence) in enumerate(zip(self._beats, self._silence, strict=True)):
            # Only silence while the store answered says anything about a peer.
            silence -= self._silence[transport.rank]
            pid = transport.peers[rank].pid
            if beat.startswith("closed"):
                if int(beat.split()[1]) < self.calls:
                    return Fault.absent(rank)
            elif silence > self._interval and rank in transport.neighbours and _is_dead(pid):
                return Fault(f"rank {rank} (process {pid}) died")
            elif silence > self._timeout:
                return Fault.silent(rank, self._timeout)
            elif silence > self._patience:
                return Fault(f"rank {rank} dropped its connections and fell silent: it or its host has died")
        if self._overdue and time.monotonic() > self._overdue[0]:
            return self._overdue[1]
        return None


def _is_dead(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True
