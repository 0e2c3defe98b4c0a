"""A forked rank, which runs the calls that its channel brings."""

import os
import pickle
import sys
import threading
import time
import warnings
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from parallel.communicator import Refusal
from parallel.launch.channel import Channel
from parallel.launch.faults import START_SECONDS, Fault
from parallel.launch.ranks import Caller, Rank
from parallel.transport.groups import FOREVER
from parallel.transport.stall import StallDetector
from parallel.transport.transport import Transport


class Worker(Caller):
    def __init__(self, channel: Channel, mail: Channel, index: int) -> None:
        self._channel, self._mail = channel, mail
        self._letters, self._delivered = 0, threading.Condition()
        self._index = index
        self._warned: set[tuple[Any, ...]] = set()
        self._stall = StallDetector()

    def notify(self, payload: Any, to_all: bool = False) -> None:
        self._channel.send(("note", payload))

    def interrupted(self) -> bool:
        return self._channel.readable()  # nothing else is sent during a call

    def serve(self, size: int, store_path: str, timeout: float) -> None:
        threading.Thread(target=self._beat, args=[timeout], daemon=True).start()
        warnings.showwarning = self._pass_on
        warnings.simplefilter("ignore" if self._index else "always")
        try:
            store = dist.FileStore(store_path, size)
            dist.init_process_group("gloo", store=store, rank=self._index, world_size=size, timeout=FOREVER)
            transport = Transport(dist.distributed_c10d._get_default_group(), max(timeout, START_SECONDS))
            rank, self._stall = Rank(transport, self._index), transport.stall
            if self._index == 0:
                rank.caller = self
                threading.Thread(target=self._deliver, args=[rank], daemon=True).start()
            self._channel.send(("returned", os.getpid()))
            while True:
                if surroundings := self._channel.receive_bytes():  # an empty one is a spent interruption
                    sys.path[:], folder, letters = pickle.loads(surroundings)
                    os.chdir(folder)
                    self._await_mail(0 if self._index else letters)
                    self._answer(rank)
        except BaseException as error:
            self._channel.send(("failed", Fault.raised(self._index, error)))
            # Stay until killed, or the others would report their lost connections as causes too.
            threading.Event().wait()

    def _deliver(self, rank: Rank) -> None:
        """Read mail as it comes, so that its sender never waits for a call to get to it."""
        try:
            while True:
                mailbox, message = self._mail.receive()
                rank.message_queue(mailbox).put(message)
                with self._delivered:
                    self._letters += 1
                    self._delivered.notify()
        except Exception as error:
            with suppress(OSError):  # the caller has gone
                self._channel.send(("failed", Fault.raised(self._index, error)))

    def _await_mail(self, letters: int) -> None:
        """A call finds all the mail that was sent before it."""
        with self._delivered:
            self._delivered.wait_for(lambda: self._letters >= letters)

    def _answer(self, rank: Rank) -> None:
        self._warned.clear()
        try:
            function, args = self._receive_call()
            value = function(rank, *args)
            answer = ("returned", None if self._index else value)
        except Refusal as refusal:
            answer = ("refused", refusal.error)
        finally:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(OSError):
                    stream.flush()
        self._channel.send(answer)

    def _receive_call(self) -> Any:
        data = self._channel.receive_bytes()
        try:
            return pickle.loads(data)
        except Exception as error:
            raise Refusal(ValueError(f"the workers cannot read the call: {error!r}")) from error

    def _pass_on(self, message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
        warning = (str(message), category, filename, lineno)
        if warning not in self._warned:
            self._warned.add(warning)
            self._channel.send(("warning", warning))

    def _beat(self, timeout: float) -> None:
        """While the caller is idle the socket fills up, and this just waits."""
        interval = min(timeout / 8, 1.0)
        with suppress(OSError):
            while self._stall.tick(interval) < timeout:
                time.sleep(interval)
                self._channel.send(("alive", None))
            self._channel.send(("failed", Fault.stuck(self._index, timeout)))
