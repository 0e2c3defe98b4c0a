"""The caller's side of workers on this host. worker.py has the other side, and describes what they send."""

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
from dataclasses import dataclass, field
from typing import Any

from parallel.launch.channel import WorkerChannels
from parallel.launch.faults import REFUSAL_SECONDS, START_SECONDS, Fault
from parallel.launch.ranks import ByRank, calls_by_rank, check_size_and_timeout
from parallel.launch.supervised import Call, Executor, Supervised
from parallel.resources import usable_cores
from parallel.transport import wire

_POLL_SECONDS = 0.05
_DEATH_REPORT_SECONDS = 2.0  # for the fork server to report that a rank has died
_REAP_SECONDS = 5.0  # for the fork server to kill the ranks and exit


class Workers(Supervised):
    """`size` new processes. The constructor does not wait for them, but the first call or `pids` does."""

    def __init__(self, size: int, *, timeout: float = 600.0, preload: Sequence[str] = ()) -> None:
        check_size_and_timeout(size, timeout)
        self.size = size
        self._pool = _WorkerPool(size, timeout, preload)
        super().__init__(self._pool)

    @property
    def pids(self) -> list[int]:
        if not self._pool.pids:
            self.call(id)  # any call waits for the workers to start
        return list(self._pool.pids)

    def send(self, queue_name: Any, message: Any) -> None:
        if not self._ended:
            self._pool.send(queue_name, message)


@dataclass
class _Replies:
    """How the ranks have ended a call so far, by rank."""

    results: dict[int, Any] = field(default_factory=dict)
    refusals: dict[int, Exception] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.results) + len(self.refusals)


class _WorkerPool(Executor):
    """The fork server's process, and the channels to it and to the ranks."""

    def __init__(self, size: int, timeout: float, preload: Sequence[str]) -> None:
        self.pids: list[int] = []  # empty until the first call
        self._size = size
        self._timeout = timeout
        socket_pairs = [socket.socketpair() for _ in range(WorkerChannels.socket_count(size))]
        caller_ends, worker_ends = zip(*socket_pairs, strict=True)
        self._fork_server = _start_fork_server(worker_ends, size, timeout, preload)
        for connection in worker_ends:
            connection.close()
        for connection in caller_ends:
            connection.settimeout(timeout)
        self._channels = WorkerChannels(caller_ends)
        self._sent_message_count = 0
        self._message_lock = threading.Lock()
        self._selector = selectors.PollSelector()
        self._selector.register(self._channels.deaths, selectors.EVENT_READ, data=None)
        for rank, channel in enumerate(self._channels.ranks):
            self._selector.register(channel, selectors.EVENT_READ, data=rank)
        super().__init__()

    def send(self, queue_name: Any, message: Any) -> None:
        pickled_message = wire.dumps((queue_name, message))
        with self._message_lock, suppress(OSError):  # if rank 0 has gone, a call reports that
            self._channels.messages.send_bytes(pickled_message)
            self._sent_message_count += 1

    def _run(self, call: Call) -> Any:
        self._send_call(call)
        return self._wait_for_results(call, self._timeout)[0]

    def _send_call(self, call: Call) -> None:
        calls = calls_by_rank(call.function, call.args, self._size)
        is_streamed = any(isinstance(argument, ByRank) and argument.streamed for argument in call.args)
        distinct_calls = {id(each): each for each in (calls[:1] if is_streamed else calls)}
        pickled_calls = {identity: _pickle_call(each) for identity, each in distinct_calls.items()}
        if not self.pids:
            # Each worker reports its pid once it has started, as if that were the result of a call.
            self.pids = self._wait_for_results(Call(id, ()), max(self._timeout, START_SECONDS))
        surroundings = wire.dumps((sys.path, os.getcwd(), self._sent_message_count))
        for rank, channel in enumerate(self._channels.ranks):
            try:
                pickled_call = pickled_calls.get(id(calls[rank])) or _pickle_call(calls[rank])
            except ValueError as error:  # the ranks before this one have begun, so they are out of step
                raise Fault(f"rank {rank} could not be called: {error}") from error
            if is_streamed:
                pickled_calls.clear()
            with self._errors_as_faults(rank):
                channel.send_bytes(surroundings)
                channel.send_bytes(pickled_call)

    def _wait_for_results(self, call: Call, timeout: float) -> list[Any]:
        """Every rank's result. A rank that sends nothing for `timeout` seconds has failed."""
        replies = _Replies()
        silence = [0.0] * self._size  # for each rank, the seconds since it sent anything
        seconds_since_refusal = 0.0
        has_sent_interruption = False
        last_poll = time.monotonic()
        while replies.count < self._size:
            if call.is_interrupted and not has_sent_interruption:
                with self._errors_as_faults(0):
                    self._channels.ranks[0].send_bytes(b"")
                has_sent_interruption = True

            ready = self._selector.select(_POLL_SECONDS)
            now = time.monotonic()
            # A much longer time means that this process was suspended, which is not held against the ranks.
            elapsed = min(now - last_poll, 4 * _POLL_SECONDS)
            last_poll = now
            silence = [seconds + elapsed for seconds in silence]
            for key, _ in ready:
                if key.fileobj is self._channels.deaths:
                    raise self._read_death_report()
                rank = key.data
                silence[rank] = 0.0
                self._receive_from(rank, call, replies)

            longest_silence = max(silence)
            if longest_silence > timeout:
                raise Fault.silent(silence.index(longest_silence), timeout)
            if replies.refusals:
                seconds_since_refusal += elapsed
                if replies.results or seconds_since_refusal > REFUSAL_SECONDS:
                    rank, error = replies.refusals.popitem()
                    raise Fault.refused_alone(rank, error)
        if replies.refusals:
            raise replies.refusals[0]
        return [replies.results[rank] for rank in range(self._size)]

    def _receive_from(self, rank: int, call: Call, replies: _Replies) -> None:
        with self._errors_as_faults(rank):
            kind, value = self._channels.ranks[rank].receive()
        if kind == "note":
            call.notify(value)
        elif kind == "warning":
            call.warnings.append(value)
        elif kind == "returned":
            replies.results[rank] = value
        elif kind == "refused":
            replies.refusals[rank] = value
        elif kind == "failed":
            wait_seconds = _DEATH_REPORT_SECONDS if value.is_like_lost_connection else 0
            raise self._first_cause(value, wait_seconds)

    @contextmanager
    def _errors_as_faults(self, rank: int) -> Iterator[None]:
        """Wrap a use of the channel to `rank`."""
        try:
            yield
        except TimeoutError:
            raise Fault.silent(rank, self._timeout) from None
        except ConnectionError:
            fault = Fault(f"rank {rank} closed its connection")
            raise self._first_cause(fault, _DEATH_REPORT_SECONDS) from None
        except Exception as error:
            raise Fault(f"rank {rank} sent what cannot be read here: {error!r}") from error

    def _first_cause(self, fault: Fault, wait_seconds: float) -> Fault:
        """The death of a rank, if the fork server reports one within `wait_seconds`. Otherwise `fault`."""
        if self._channels.deaths.is_readable(wait_seconds):
            return self._read_death_report()
        return fault

    def _read_death_report(self) -> Fault:
        try:
            return self._channels.deaths.receive()
        except OSError:
            return Fault(f"every rank died with the parent process of the workers, {self._fork_server.pid}")

    def _halt(self) -> None:
        # The fork server kills and reaps the ranks. If init inherited them, it might leave them as zombies.
        self._fork_server.terminate()
        try:
            self._fork_server.wait(_REAP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._fork_server.pid, signal.SIGKILL)
            self._fork_server.wait()

    def _free(self) -> None:
        self._channels.close()


def _start_fork_server(
    sockets: Sequence[socket.socket], size: int, timeout: float, preload: Sequence[str]
) -> subprocess.Popen[bytes]:
    descriptors = [connection.fileno() for connection in sockets]
    import_path = [entry for entry in sys.path if isinstance(entry, str)]
    program = (
        f"import sys; sys.path[:] = {import_path}; from parallel.launch.fork_server import main; "
        f"main({os.getpid()}, {descriptors}, {float(timeout)}, {list(preload)})"
    )
    thread_count = str(_threads_per_rank(size))
    environment = os.environ | {
        "OMP_NUM_THREADS": thread_count,
        "MKL_NUM_THREADS": thread_count,
        "OPENBLAS_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    return subprocess.Popen(
        [sys.executable, "-c", program],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        env=environment,
        process_group=0,  # a process group of its own is out of the reach of the terminal's Ctrl-C
    )


def _threads_per_rank(size: int) -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "")
    total = int(requested) if requested.isdigit() else usable_cores()
    return max(1, total // size)


def _pickle_call(call: tuple[Any, ...]) -> memoryview:
    try:
        return wire.dumps(call)
    except Exception as error:
        raise ValueError(f"the call cannot be sent to the workers: {error}") from error
