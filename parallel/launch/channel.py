"""Sends Python values over a socket between the caller and one of the processes that it started."""

import pickle
import select
import socket
import struct
import threading
from collections.abc import Container, Sequence
from typing import Any

from parallel.transport import wire

_HEADER = struct.Struct("q")  # the length of the bytes that follow


class Channel:
    """Whole messages over a stream socket. Several threads may send, but only one may receive.

    The socket's timeout bounds each wait for progress, and not a whole transfer.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._send_lock = threading.Lock()
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def fileno(self) -> int:
        return self.socket.fileno()

    def is_readable(self, wait_seconds: float = 0.0) -> bool:
        return bool(self._poll.poll(wait_seconds * 1000))

    def send(self, value: Any) -> None:
        self.send_bytes(wire.dumps(value))

    def receive(self) -> Any:
        return pickle.loads(self.receive_bytes())

    def send_bytes(self, data: memoryview | bytes) -> None:
        with self._send_lock:
            self._write(_HEADER.pack(len(data)))
            self._write(data)

    def receive_bytes(self) -> bytearray:
        [length] = _HEADER.unpack(self._read(_HEADER.size))
        return self._read(length)

    def _write(self, data: memoryview | bytes) -> None:
        # `sendall` would apply the timeout to the whole transfer.
        unsent = memoryview(data)
        while unsent:
            count = self.socket.send(unsent, socket.MSG_NOSIGNAL)
            unsent = unsent[count:]

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        unfilled = memoryview(data)
        while unfilled:
            count = self.socket.recv_into(unfilled)
            if count == 0:
                raise ConnectionResetError("the other process has gone")
            unfilled = unfilled[count:]
        return data


class WorkerChannels:
    """One side's ends of all sockets between the caller and its workers."""

    def __init__(self, sockets: Sequence[socket.socket]) -> None:
        self._all = [Channel(connection) for connection in sockets]
        self.deaths = self._all[0]  # on which the fork server reports the death of a rank
        self.messages = self._all[1]  # which carries what `Ranks.send` gives to rank 0
        self.ranks = self._all[2:]  # for each rank, the calls to it and its replies

    @staticmethod
    def socket_count(rank_count: int) -> int:
        return 2 + rank_count

    def close(self, keep: Container[Channel] = ()) -> None:
        for channel in self._all:
            if channel not in keep:
                channel.socket.close()
