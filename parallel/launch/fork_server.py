"""The workers' parent: imports torch once, forks the ranks, and takes them along when the caller goes."""

import ctypes
import gc
import importlib
import os
import signal
import socket
import traceback
from contextlib import suppress
from typing import NoReturn

from parallel.launch.channel import Channel
from parallel.launch.faults import Fault

_PR_SET_PDEATHSIG = 1
_TICK_SECONDS = 0.2
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM}


def main(caller: int, descriptors: list[int], timeout: float, preload: list[str]) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # the caller may have ignored them
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    lifeline, mail, *channels = (Channel(socket.socket(fileno=descriptor)) for descriptor in descriptors)
    ranks: dict[int, int] = {}
    try:
        _import(preload)
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        store = os.memfd_create("zoo-store")
        for index in range(len(channels)):
            ranks[_fork(index, lifeline, mail, channels, store, timeout)] = index
        for channel in mail, *channels:
            channel.socket.close()
        _watch(caller, lifeline, ranks)
    except Exception as error:
        cause = f"no rank could start: {type(error).__name__}: {error}"
        with suppress(OSError):
            lifeline.send(Fault(cause, traceback.format_exc()))
    for pid in ranks:
        os.kill(pid, signal.SIGKILL)
    for pid in ranks:
        os.waitpid(pid, 0)
    os._exit(0)


def _import(preload: list[str]) -> None:
    """Nothing here may start a thread or touch CUDA, for neither survives a fork."""
    # Collecting during imports is wasted time, and afterwards it would copy the pages that ranks share.
    gc.disable()
    for module in "parallel.launch.worker", *preload:
        importlib.import_module(module)
    importlib.import_module("parallel.transport.segment").library()
    gc.freeze()
    gc.enable()


def _fork(
    index: int, lifeline: Channel, mail: Channel, channels: list[Channel], store: int, timeout: float
) -> int:
    from parallel.launch.worker import Worker

    nursery = os.getpid()
    if pid := os.fork():
        return pid
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        for other in lifeline, *channels[:index], *channels[index + 1 :]:
            other.socket.close()
        if index:
            mail.socket.close()
        if os.getppid() == nursery:
            Worker(channels[index], mail, index).serve(len(channels), f"/proc/self/fd/{store}", timeout)
    finally:
        os._exit(1)


def _watch(caller: int, lifeline: Channel, ranks: dict[int, int]) -> None:
    """Return when the caller dies or asks, or once a rank's death has been reported."""
    while os.getppid() == caller:
        received = signal.sigtimedwait(_SIGNALS, _TICK_SECONDS)
        if received and received.si_signo == signal.SIGTERM:
            return
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid in ranks:
            code = os.waitstatus_to_exitcode(status)
            how = f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
            lifeline.send(Fault(f"rank {ranks.pop(pid)} (process {pid}) {how}"))
            return


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
