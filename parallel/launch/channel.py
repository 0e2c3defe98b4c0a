"""Values over a socket between the caller and one of its processes."""

import pickle
import select
import socket
import struct
import threading
from typing import Any

from parallel.transport import wire

_LENGTH = struct.Struct("q")


class Channel:
    """The socket's timeout bounds a wait for any progress, not a whole transfer."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def fileno(self) -> int:
        return self.socket.fileno()

    def readable(self, seconds: float = 0.0) -> bool:
        return bool(self._poll.poll(seconds * 1000))

    def send(self, value: Any) -> None:
        self.send_bytes(wire.dumps(value))

    def receive(self) -> Any:
        return pickle.loads(self.receive_bytes())

    def send_bytes(self, data: memoryview | bytes) -> None:
        with self._sending:
            for part in memoryview(_LENGTH.pack(len(data))), memoryview(data):
                while part:
                    part = part[self.socket.send(part, socket.MSG_NOSIGNAL) :]

    def receive_bytes(self) -> bytearray:
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            count = self.socket.recv_into(rest)
            if not count:
                raise ConnectionResetError("the other process has gone")
            rest = rest[count:]
        return data
