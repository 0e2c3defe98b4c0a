"""Launched ranks have no supervisor, so they watch each other through the store of torch.distributed.

Each rank keeps a heartbeat in the store: a number that grows, or "closed N" once the rank has closed after
finishing N calls. The first rank to find a fault writes it under the key "fault", and all ranks raise it.

A rank watches only a few others, or the store's load would grow with the square of the world.
"""

import json
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from parallel.launch.background import Background
from parallel.launch.faults import Fault
from parallel.transport.transport import Transport

_FAULT_KEY = "fault"
_CLOSED = "closed "
_LOST_CONNECTION_SECONDS = 3.0  # the silence that makes a fault once a connection has been lost
_STORE_SECONDS = 1.0  # for a healthy store to answer


class Watchdog:
    """Agrees with the other ranks on the first fault, and passes it to `on_fault`.

    One thread talks to the store. A second thread measures the silences, since a cut link blocks the first.
    """

    def __init__(
        self, transport: Transport, timeout: float, background: Background, on_fault: Callable[[Fault], None]
    ) -> None:
        self.fault: Fault | None = None  # the fault that the ranks have agreed on
        self.is_in_call = False
        self._transport = transport
        self._timeout = timeout
        self._background = background
        self._on_fault = on_fault
        self._started_calls = 0
        self._interval = min(timeout / 8, 0.25)
        self._silence_limit = timeout  # shorter once a connection has been lost
        self._proposed_fault: Fault | None = None  # what this rank has found, for the store
        self._call_deadline: tuple[float, Fault] | None = (
            None  # a time, and the fault if the call outlasts it
        )
        self._asked_at = time.monotonic()  # when the store was last asked for a fault, and had none

        # The watchdog has its own connection to the store, which no wait of the program's can hold up.
        self._store = transport.store.clone()  # type: ignore[attr-defined]
        watched = watched_ranks(transport.rank, transport.size)
        self._heartbeat_keys = {rank: f"beat-{rank}" for rank in watched}
        self._heartbeats = dict.fromkeys(watched, "")
        # For each rank, the seconds since its heartbeat changed. This rank reads its own heartbeat back too,
        # so its own entry tells for how long the store has not answered.
        self._silence = dict.fromkeys(watched, 0.0)
        for key in self._heartbeat_keys.values():
            self._store.compare_set(key, "", "0")

        self._fault_lock = threading.Lock()
        self._fault_known = threading.Event()
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=self._talk_to_store, daemon=True),
            threading.Thread(target=self._measure_silences, daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    @property
    def is_at_work(self) -> bool:
        """Whether this rank and the others may be waiting for each other."""
        return self.is_in_call or self._background.is_busy

    def begin_call(self) -> None:
        self._started_calls += 1
        self.is_in_call = True

    def end_call(self) -> None:
        self._call_deadline = None
        self.is_in_call = False

    def require_no_missed_fault(self) -> None:
        """A rank that was stopped may find all that it waited for, though the others have given up on it."""
        deadline = time.monotonic() + 2 * _STORE_SECONDS
        while self._asked_at + self._timeout / 2 < time.monotonic() < deadline and self.fault is None:
            self._fault_known.wait(self._interval)
        if self.fault is not None:
            raise self.fault

    def expect_call_to_end(self, seconds: float, otherwise: Fault) -> None:
        """Report the fault `otherwise` unless the present call ends within `seconds`."""
        self._call_deadline = (time.monotonic() + seconds, otherwise)

    def report(self, fault: Fault) -> Fault:
        """Propose `fault` to all ranks. Returns the first cause, which may be an earlier fault."""
        self._propose(fault)
        has_store_answered = self._fault_known.wait(_STORE_SECONDS + self._interval)
        if not has_store_answered:
            self._accept(fault)
        return self.fault or fault

    def wait_for_silent_rank(self) -> None:
        """After a lost connection, wait a little to learn which rank's heartbeat has stopped."""
        self._silence_limit = min(self._timeout, _LOST_CONNECTION_SECONDS)
        self._fault_known.wait(self._silence_limit + 2 * _STORE_SECONDS)

    def close(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(2 * _STORE_SECONDS)

    def _propose(self, fault: Fault) -> None:
        if self._proposed_fault is None:
            self._proposed_fault = fault

    def _accept(self, fault: Fault) -> None:
        with self._fault_lock:
            if self.fault is None:
                self.fault = fault
                self._fault_known.set()
                self._on_fault(fault)

    def _talk_to_store(self) -> None:
        rank = self._transport.rank
        heartbeat = 0
        try:
            while not self._stopped.wait(self._interval):
                self._check_gpu()
                asked_at = time.monotonic()
                fault = self._agree_on_fault()
                if fault is not None:
                    self._accept(fault)
                    # The store may end with this process, so give the other ranks time to read the fault.
                    time.sleep(2 * self._interval)
                    return
                self._asked_at = asked_at
                heartbeat += 1
                self._store.set(self._heartbeat_keys[rank], str(heartbeat))
                self._read_heartbeats()
            finished_calls = self._started_calls - 1 if self.is_at_work else self._started_calls
            self._store.set(self._heartbeat_keys[rank], f"{_CLOSED}{finished_calls}")
        except RuntimeError:  # the store has gone
            self._silence[rank] = math.inf

    def _check_gpu(self) -> None:
        # Between calls the GPU belongs to the program, and a query could spoil a graph that it is capturing.
        if self.is_in_call and self._transport.stall.tick(self._interval) >= self._timeout:
            self._propose(Fault.stuck(self._transport.rank, self._timeout))

    def _agree_on_fault(self) -> Fault | None:
        """Write this rank's fault to the store unless one is there already, and return the one that is."""
        proposed = self._proposed_fault
        if proposed is not None:
            self._store.compare_set(_FAULT_KEY, "", json.dumps([str(proposed), proposed.trace]))
        if not self._store.check([_FAULT_KEY]):
            return None
        cause, trace = json.loads(self._store.get(_FAULT_KEY))
        return Fault(cause, trace)

    def _read_heartbeats(self) -> None:
        all_stored = self._store.multi_get(list(self._heartbeat_keys.values()))
        for rank, stored in zip(self._heartbeat_keys, all_stored, strict=True):
            heartbeat = stored.decode()
            if heartbeat != self._heartbeats[rank]:
                self._heartbeats[rank] = heartbeat
                self._silence[rank] = 0.0

    def _measure_silences(self) -> None:
        # Counting intervals, unlike reading a clock, leaves out the time that this process spent suspended.
        while not self._stopped.wait(self._interval) and self.fault is None:
            for rank in self._heartbeat_keys:
                self._silence[rank] += self._interval
            fault = self._find_fault() if self.is_at_work else None
            if fault is not None:
                self.report(fault)

    def _find_fault(self) -> Fault | None:
        if self._silence[self._transport.rank] > self._silence_limit:
            return Fault(
                "the host of the program's rank 0, which keeps the store, did not respond or has gone"
            )
        for rank in self._heartbeat_keys:
            fault = self._fault_of(rank)
            if fault is not None:
                return fault
        call_deadline = self._call_deadline  # read once, since the next call resets it from another thread
        if call_deadline is not None:
            deadline, fault = call_deadline
            if time.monotonic() > deadline:
                return fault
        return None

    def _fault_of(self, rank: int) -> Fault | None:
        heartbeat = self._heartbeats[rank]
        if heartbeat.startswith(_CLOSED):
            finished_calls = int(heartbeat.removeprefix(_CLOSED))
            return Fault.absent(rank) if finished_calls < self._started_calls else None

        # A rank's silence says something about it only for the time in which the store has answered.
        silence = self._silence[rank] - self._silence[self._transport.rank]
        pid = self._transport.peers[rank].pid
        if silence > self._interval and rank in self._transport.host_ranks and _is_dead(pid):
            return Fault(f"rank {rank} (process {pid}) died")
        if silence > self._timeout:
            return Fault.silent(rank, self._timeout)
        has_dropped_connections = rank in self._transport.lost_ranks and silence > _LOST_CONNECTION_SECONDS
        if has_dropped_connections or silence > self._silence_limit:
            return Fault(f"rank {rank} dropped its connections and fell silent: it or its host has died")
        return None


def watched_ranks(rank: int, size: int) -> list[int]:
    """`rank` itself, rank 0, and the ranks that are a power of two away.

    Those include its parent and its children in the tree that ends a call. So whichever rank waits there for
    a lost one finds the fault, even if all others have left the call.
    """
    distances = [1 << bit for bit in range((size - 1).bit_length())]
    return sorted({0, rank, *((rank + sign * distance) % size for distance in distances for sign in (-1, 1))})


def _is_dead(pid: int) -> bool:
    """Whether a process of this host is gone, or is a zombie that its parent has not yet reaped."""
    try:
        status_line = Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True
    # The state follows the program's name, which is in parentheses and may hold any character.
    state = status_line.rpartition(")")[2].split()[0]
    return state == "Z"
