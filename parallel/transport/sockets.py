"""Links over TCP, for ranks that share no memory. A record crosses the network in one trip, unasked.

Each direction of a link is a connection of its own, which the sender opens for its first record. A thread of
the receiver takes records off the connection as they come, so that they travel while both ranks compute.
"""

import hmac
import secrets
import socket
import struct
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from parallel.transport import wire
from parallel.transport.links import Link
from parallel.transport.network import listen
from parallel.transport.segment import Aborted

_TOKEN_BYTES = 32
_GREETING = struct.Struct(f"<{_TOKEN_BYTES}sqq")  # the listener's token, the link's number, the sender's rank
_LENGTH = struct.Struct("<q")  # of the record that follows
_GREETING_SECONDS = 30.0
_RETRY_SECONDS = 0.1
_READ_AHEAD_BYTES = 64 << 20  # for each link. Past this, unread records stay with their sender
_LINGER = struct.pack("ii", True, 2)  # closing waits this many seconds for the last bytes to arrive
# Probes keep a router from forgetting an idle connection. It takes hours without an answer to end one,
# because it is the watchdog that decides when a rank is lost.
_KEEPALIVE_OPTIONS = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 60, socket.TCP_KEEPCNT: 127}


class Endpoint(NamedTuple):
    """Where a rank listens. It admits only connections that begin with its random `token`."""

    address: str
    port: int
    token: str


class _Inbox:
    """The records that have arrived on one link, and that the rank has not yet read."""

    def __init__(self) -> None:
        self.is_connected = False
        self._records: deque[bytearray] = deque()
        self._byte_count = 0
        self._error: RuntimeError | None = None
        self._changed = threading.Condition()

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._byte_count < _READ_AHEAD_BYTES or self._error)

    def put(self, record: bytearray) -> None:
        with self._changed:
            self._records.append(record)
            self._byte_count += len(record)
            self._changed.notify_all()

    def end(self, error: RuntimeError) -> None:
        """Raise `error` in the reader, once it has taken the records that are here."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def take(self) -> bytearray:
        with self._changed:
            self._changed.wait_for(lambda: self._records or self._error)
            if self._error is not None and not self._records:
                raise self._error
            record = self._records.popleft()
            self._byte_count -= len(record)
            self._changed.notify_all()
            return record


class Sockets:
    """All of one rank's connections, and the listener that admits them."""

    def __init__(self, rank: int, address: str, connect_timeout: float) -> None:
        self.lost_ranks: set[int] = set()  # whose connections have ended
        self._rank = rank
        self._local_ranks: list[int] = []
        self._connect_timeout = connect_timeout
        self._listener = listen(address)
        self.endpoint = Endpoint(address, self._listener.getsockname()[1], secrets.token_hex(_TOKEN_BYTES))
        self._lock = threading.Lock()
        self._is_aborted = False
        self._inboxes: dict[tuple[int, int], _Inbox] = defaultdict(_Inbox)  # by link number and sender
        self._incoming: dict[socket.socket, threading.Thread] = {}  # each with the thread that reads it
        self._outgoing: list[socket.socket] = []
        self._acceptor = threading.Thread(target=self._accept, name="zoo-listener", daemon=True)

    def start(self, local_ranks: list[int]) -> None:
        """Begin to admit connections. `local_ranks` are the ranks of this host."""
        self._local_ranks = local_ranks
        self._acceptor.start()

    def inbox(self, link_number: int, sender: int) -> _Inbox:
        with self._lock:
            inbox = self._inboxes[link_number, sender]
            if self._is_aborted:
                inbox.end(Aborted())
            return inbox

    def connect(self, link_number: int, endpoint: Endpoint) -> socket.socket:
        """Open one direction of a link. This waits for the other host, but not for the rank on it."""
        connection = socket.socket(socket.AF_INET6 if ":" in endpoint.address else socket.AF_INET)
        with self._lock:
            self._outgoing.append(connection)
            if self._is_aborted:
                raise Aborted
        _keep_alive(connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.settimeout(self._connect_timeout)
        connection.connect((endpoint.address, endpoint.port))
        connection.settimeout(None)
        greeting = _GREETING.pack(bytes.fromhex(endpoint.token), link_number, self._rank)
        connection.sendall(greeting, socket.MSG_NOSIGNAL)
        return connection

    def abort(self) -> None:
        """End every wait, in any thread, and refuse further connections."""
        with self._lock:
            self._is_aborted = True
            for inbox in self._inboxes.values():
                inbox.end(Aborted())
            for connection in (self._listener, *self._incoming, *self._outgoing):
                with suppress(OSError):  # the other side has ended it already
                    connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.abort()
        self._acceptor.join()
        self._listener.close()
        with self._lock:
            readers = list(self._incoming.values())
        for reader in readers:
            reader.join()
        while self._outgoing:
            connection = self._outgoing.pop()
            # A container's network may end with this process, and take unsent bytes with it.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER)
            connection.close()

    def _accept(self) -> None:
        while not self._is_aborted:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # the listener has been shut down, or the process is out of descriptors for now
                time.sleep(0 if self._is_aborted else _RETRY_SECONDS)
                continue
            with self._lock:
                if self._is_aborted:
                    connection.close()
                    return
                reader = threading.Thread(target=self._serve, args=[connection], name="zoo-link", daemon=True)
                self._incoming[connection] = reader
                reader.start()

    def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError):  # a stranger has hung up, or has said nothing
            if admitted := self._admit(connection):
                self._read_records(connection, *admitted)
        with self._lock:
            del self._incoming[connection]
            connection.close()

    def _admit(self, connection: socket.socket) -> tuple[int, _Inbox] | None:
        """The sender and the inbox of a new connection, or None if it is none of this rank's links."""
        connection.settimeout(_GREETING_SECONDS)
        token, link_number, sender = _GREETING.unpack(_read(connection, _GREETING.size))
        if not hmac.compare_digest(token.hex(), self.endpoint.token):
            return None
        # A rank of this host may send code unsigned, so no other host may pose as one.
        is_from_this_host = connection.getpeername()[0] == connection.getsockname()[0]
        if sender in self._local_ranks and not is_from_this_host:
            return None
        connection.settimeout(None)
        _keep_alive(connection)
        inbox = self.inbox(link_number, sender)
        with self._lock:
            if inbox.is_connected:
                return None
            inbox.is_connected = True
        return sender, inbox

    def _read_records(self, connection: socket.socket, sender: int, inbox: _Inbox) -> None:
        try:
            while not self._is_aborted:
                [length] = _LENGTH.unpack(_read(connection, _LENGTH.size))
                inbox.put(_read(connection, length))
                inbox.wait_for_room()
        except (OSError, ValueError, MemoryError) as error:
            self.lost_ranks.add(sender)
            inbox.end(RuntimeError(f"the connection from rank {sender} has ended: {error!r}"))


class SocketLink(Link):
    """A link to the rank `peer`, which listens at `endpoint`. Both ranks give the link the same `number`."""

    def __init__(self, sockets: Sockets, number: int, peer: int, endpoint: Endpoint) -> None:
        super().__init__()
        self._sockets = sockets
        self._number = number
        self._peer = peer
        self._endpoint = endpoint
        self._inbox = sockets.inbox(number, peer)
        self._connection: socket.socket | None = None
        self._next_record = bytearray()

    def write(self, record: Tensor) -> None:
        header = _LENGTH.pack(record.nbytes)
        body = wire.bytes_of(record)
        sent_count = 0
        with self._naming_the_peer():
            if self._connection is None:
                self._connection = self._sockets.connect(self._number, self._endpoint)
            if not self._backlog:
                with suppress(BlockingIOError):
                    flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
                    sent_count = self._connection.sendmsg([header, body], [], flags)
        unsent = header[sent_count:] + body[max(sent_count - len(header), 0) :]  # which makes a copy
        if unsent:
            self._defer(lambda: self._send_all(unsent))

    def read_length(self) -> int:
        self._next_record = self._inbox.take()
        return len(self._next_record)

    def read(self, record: Tensor) -> None:
        if self._next_record:
            record.view(-1).view(torch.uint8).copy_(torch.frombuffer(self._next_record, dtype=torch.uint8))
        self._next_record = bytearray()

    def _send_all(self, data: bytes) -> None:
        assert self._connection is not None
        with self._naming_the_peer():
            self._connection.sendall(data, socket.MSG_NOSIGNAL)

    @contextmanager
    def _naming_the_peer(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = f"rank {self._peer} at {self._endpoint.address} port {self._endpoint.port}"
            raise RuntimeError(f"the connection to {place} has failed: {error!r}") from error


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for option, value in _KEEPALIVE_OPTIONS.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _read(connection: socket.socket, length: int) -> bytearray:
    data = bytearray(length)
    unfilled = memoryview(data)
    while unfilled:
        # Waiting for all of it takes the interpreter's lock once for a record, and not once for a packet.
        count = connection.recv_into(unfilled, 0, socket.MSG_WAITALL)
        if count == 0:
            raise ConnectionResetError("the other side has closed it")
        unfilled = unfilled[count:]
    return data
