"""The parent process of the workers.

It imports torch once and forks the ranks. Then it waits until a rank dies, which it reports to the caller, or
until the caller dies or sends SIGTERM. In every case it ends by killing the ranks that are left.

A scheduler sends SIGTERM to every process of a job. The caller may then need the ranks to save, so they and
this process ignore any SIGTERM but the caller's.
"""

import ctypes
import gc
import importlib
import os
import signal
import socket
import traceback
from contextlib import suppress
from typing import NoReturn

from parallel.launch.channel import Channel, WorkerChannels
from parallel.launch.faults import Fault

_PR_SET_PDEATHSIG = 1  # the option of prctl that names a signal to get when the parent process dies
_POLL_SECONDS = 0.2
_AWAITED_SIGNALS = {signal.SIGCHLD, signal.SIGTERM}


def main(caller_pid: int, descriptors: list[int], timeout: float, preload: list[str]) -> NoReturn:
    """`descriptors` are this side's ends of the sockets, in the order that `WorkerChannels` gives them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for signal_number in _AWAITED_SIGNALS:
        signal.signal(signal_number, signal.SIG_DFL)  # if the caller ignores a signal, so would this process
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    channels = WorkerChannels([socket.socket(fileno=descriptor) for descriptor in descriptors])
    rank_by_pid: dict[int, int] = {}
    try:
        _import_before_forking(preload)
        signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)
        store_descriptor = os.memfd_create("zoo-store")  # the file by which the ranks find each other
        for rank in range(len(channels.ranks)):
            pid = _fork_rank(rank, channels, f"/proc/self/fd/{store_descriptor}", timeout)
            rank_by_pid[pid] = rank
        channels.close(keep=[channels.deaths])
        _wait_for_an_end(caller_pid, channels.deaths, rank_by_pid)
    except Exception as error:
        cause = f"no rank could start: {type(error).__name__}: {error}"
        with suppress(OSError):
            channels.deaths.send(Fault(cause, traceback.format_exc()))
    for pid in rank_by_pid:
        os.kill(pid, signal.SIGKILL)
    for pid in rank_by_pid:
        os.waitpid(pid, 0)
    os._exit(0)


def _import_before_forking(preload: list[str]) -> None:
    """Nothing that is imported here may start a thread or touch CUDA, since neither survives a fork."""
    # Garbage collection is wasted time during imports. After the fork it would write to the imported objects,
    # and so make each rank copy the memory pages that the ranks could share.
    gc.disable()
    for module in ("parallel.launch.worker", *preload):
        importlib.import_module(module)
    from parallel.transport.segment import library

    library()
    gc.freeze()
    gc.enable()


def _fork_rank(rank: int, channels: WorkerChannels, store_path: str, timeout: float) -> int:
    """Fork a rank and return its pid. The child never returns from here."""
    from parallel.launch.worker import Worker

    server_pid = os.getpid()
    pid = os.fork()
    if pid != 0:
        return pid
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED_SIGNALS)
        used_channels = [channels.ranks[rank]]
        if rank == 0:
            used_channels.append(channels.messages)
        channels.close(keep=used_channels)
        if os.getppid() == server_pid:  # otherwise the fork server died before prctl took effect
            worker = Worker(rank, channels.ranks[rank], channels.messages)
            worker.serve(len(channels.ranks), store_path, timeout)
    finally:
        os._exit(1)


def _wait_for_an_end(caller_pid: int, deaths: Channel, rank_by_pid: dict[int, int]) -> None:
    """Return when the caller dies or sends SIGTERM, or once a rank's death has been reported."""
    while os.getppid() == caller_pid:
        received = signal.sigtimedwait(_AWAITED_SIGNALS, _POLL_SECONDS)
        if received is not None and received.si_signo == signal.SIGTERM and received.si_pid == caller_pid:
            return
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid in rank_by_pid:
            rank = rank_by_pid.pop(pid)
            deaths.send(Fault(f"rank {rank} (process {pid}) {_describe_exit(status)}"))
            return


def _describe_exit(wait_status: int) -> str:
    code = os.waitstatus_to_exitcode(wait_status)
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:  # most real-time signals have no name
        return f"was killed by signal {-code}"
