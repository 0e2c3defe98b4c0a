"""The caller's side of workers on this host."""

import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from parallel.launch.channel import Channel
from parallel.launch.faults import REFUSAL_SECONDS, START_SECONDS, Fault
from parallel.launch.ranks import ByRank, check_limits
from parallel.launch.supervised import Call, Executor, Supervised
from parallel.resources import usable_cores
from parallel.transport import wire

_TICK_SECONDS = 0.05
_DEATH_SECONDS = 2.0  # for the nursery to report a death
_REAP_SECONDS = 5.0


class Workers(Supervised):
    """`size` new processes. The constructor does not wait for them; the first call or `pids` does."""

    def __init__(self, size: int, *, timeout: float = 600.0, preload: Sequence[str] = ()) -> None:
        check_limits(size, timeout)
        self.size = size
        self._pool = _WorkerPool(size, timeout, preload)
        super().__init__(self._pool)

    @property
    def pids(self) -> list[int]:
        if not self._pool.pids:
            self.call(id)
        return list(self._pool.pids)

    def send(self, mailbox: Any, message: Any) -> None:
        if not self._ended:
            self._pool.send(mailbox, message)


def _threads_per_rank(size: int) -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, (int(asked) if asked.isdigit() else usable_cores()) // size)


def _work(call: Call, rank: int) -> memoryview:
    own = tuple(argument.values[rank] if isinstance(argument, ByRank) else argument for argument in call.args)
    try:
        return wire.dumps((call.function, own))
    except Exception as error:
        raise ValueError(f"the call cannot be sent to the workers: {error}") from error


class _WorkerPool(Executor):
    """A channel to each rank, one for mail, and a lifeline over which the nursery reports deaths."""

    def __init__(self, size: int, timeout: float, preload: Sequence[str]) -> None:
        self.pids: list[int] = []
        self._timeout = timeout
        ours, theirs = zip(*(socket.socketpair() for _ in range(size + 2)), strict=True)
        descriptors = [connection.fileno() for connection in theirs]
        path = [entry for entry in sys.path if isinstance(entry, str)]
        arguments = (os.getpid(), descriptors, float(timeout), list(preload))
        program = f"import sys; sys.path[:] = {path}; from parallel.launch.fork_server import main; "
        program += f"main{arguments}"
        threads = str(_threads_per_rank(size))
        settings = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
        settings |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        self._nursery = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            env=os.environ | settings,
            process_group=0,  # out of the reach of the terminal's Ctrl-C
        )
        for connection in theirs:
            connection.close()
        for connection in ours:
            connection.settimeout(timeout)
        self._lifeline, self._mail, *self._channels = map(Channel, ours)
        self._letters = 0  # sent so far
        self._sending = threading.Lock()
        self._selector = selectors.PollSelector()
        for rank, channel in [(None, self._lifeline), *enumerate(self._channels)]:
            self._selector.register(channel, selectors.EVENT_READ, rank)
        super().__init__()

    def send(self, mailbox: Any, message: Any) -> None:
        data = wire.dumps((mailbox, message))
        with self._sending, suppress(OSError):  # a rank that has gone is reported by a call
            self._mail.send_bytes(data)
            self._letters += 1

    def _run(self, call: Call) -> Any:
        work = _work(call, 0)
        if not self.pids:
            self.pids = self._gather(Call(id, ()), max(self._timeout, START_SECONDS))
        surroundings = wire.dumps((sys.path, os.getcwd(), self._letters))
        for rank, channel in enumerate(self._channels):
            if rank and any(isinstance(argument, ByRank) for argument in call.args):
                try:
                    work = _work(call, rank)
                except ValueError as error:  # the ranks before it have begun
                    raise Fault(f"rank {rank} could not be called: {error}") from error
            with self._blaming(rank):
                channel.send_bytes(surroundings)
                channel.send_bytes(work)
        del work
        return self._gather(call, self._timeout)[0]

    def _gather(self, call: Call, patience: float) -> list[Any]:
        """Every rank's answer."""
        answers: dict[int, Any] = {}
        refusals: dict[int, Exception] = {}
        silence = [0.0] * len(self._channels)
        since_refusal, told, now = 0.0, False, time.monotonic()
        while len(answers) + len(refusals) < len(self._channels):
            if call.unwanted and not told:
                with self._blaming(0):
                    self._channels[0].send_bytes(b"")
                told = True
            ready = self._selector.select(_TICK_SECONDS)
            # Time that this process spent suspended is not held against the ranks.
            before, now = now, time.monotonic()
            elapsed = min(now - before, 4 * _TICK_SECONDS)
            silence = [seconds + elapsed for seconds in silence]
            for key, _ in ready:
                if (rank := key.data) is None:
                    raise self._death()
                silence[rank] = 0.0
                match self._receive(rank):
                    case "note", payload:
                        call.notify(payload)
                    case "warning", warning:
                        call.warnings.append(warning)
                    case "returned", value:
                        answers[rank] = value
                    case "refused", error:
                        refusals[rank] = error
                    case "failed", fault:
                        died = self._lifeline.readable(_DEATH_SECONDS if fault.may_be_knock_on else 0)
                        raise self._death() if died else fault
            if max(silence) > patience:
                raise Fault.silent(silence.index(max(silence)), patience)
            since_refusal += elapsed if refusals else 0.0
            if refusals and (answers or since_refusal > REFUSAL_SECONDS):
                raise Fault.refused_alone(*refusals.popitem())
        if refusals:
            raise refusals[0]
        return [answers[rank] for rank in sorted(answers)]

    def _receive(self, rank: int) -> tuple[str, Any]:
        with self._blaming(rank):
            return self._channels[rank].receive()

    @contextmanager
    def _blaming(self, rank: int) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise Fault.silent(rank, self._timeout) from None
        except ConnectionError:
            died = self._lifeline.readable(_DEATH_SECONDS)
            raise self._death() if died else Fault(f"rank {rank} closed its connection") from None
        except Exception as error:
            raise Fault(f"rank {rank} sent what cannot be read here: {error!r}") from error

    def _death(self) -> Fault:
        try:
            return self._lifeline.receive()
        except OSError:
            return Fault(f"every rank died with the parent process of the workers, {self._nursery.pid}")

    def _halt(self) -> None:
        # The nursery kills and reaps the ranks, which init might leave as zombies.
        self._nursery.terminate()
        try:
            self._nursery.wait(_REAP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._nursery.pid, signal.SIGKILL)
            self._nursery.wait()

    def _free(self) -> None:
        for channel in self._lifeline, self._mail, *self._channels:
            channel.socket.close()
