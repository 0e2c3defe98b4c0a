"""Turns Python values into the records of a link, and back.

Ranks of one host trust each other, and use pickle. A message between hosts is data, or else a signed pickle.
"""

import io
import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from parallel.communicator import Unsendable
from parallel.transport import data, wire
from parallel.transport.links import Link
from parallel.transport.signing import KEY_ADVICE, KEY_VARIABLE, SIGNATURE_BYTES, ClusterKey
from parallel.transport.vocabulary import NotData

# The last byte of a record between hosts. Code has its signature just before that.
_DATA = b"d"
_CODE = b"c"


class Message:
    """A value to send. Each of its forms is made at most once, however many ranks get it."""

    def __init__(self, value: Any, with_functions: bool) -> None:
        self._value = value
        self._with_functions = with_functions

    @cached_property
    def pickled(self) -> memoryview:
        try:
            return wire.dumps(self._value)
        except Exception as error:
            raise Unsendable(str(error)) from error

    @cached_property
    def tree(self) -> Any:
        """The value as data, or the `NotData` error that says why it is none."""
        try:
            return data.to_tree(self._value, self._with_functions)
        except NotData as error:
            return error

    @cached_property
    def as_data(self) -> memoryview:
        file = io.BytesIO()
        data.dump(self.tree, file)
        file.write(_DATA)
        return file.getbuffer()


class Mailbox:
    """The messages to and from one rank of this host."""

    kind = "local"

    def __init__(self, link: Link) -> None:
        self._link = link

    def check(self, message: Message) -> None:
        """Raise `Unsendable` if `post` would."""
        message.pickled  # noqa: B018

    def post(self, message: Message) -> None:
        self._write(message.pickled)

    def fetch(self) -> Any:
        return pickle.loads(self._read())

    def _write(self, record: memoryview | bytearray) -> None:
        self._link.write(torch.frombuffer(record, dtype=torch.uint8))

    def _read(self) -> bytearray:
        record = bytearray(self._link.read_length())
        self._link.read(torch.frombuffer(record, dtype=torch.uint8))
        return record


@dataclass
class Direction:
    """One direction of a link between hosts."""

    # This has the receiver's random token, so no other link has this name, in this job or in any other.
    name: str
    message_count: int = 0

    def next_place(self) -> str:
        self.message_count += 1
        return f"{self.name} message {self.message_count}"


class RemoteMailbox(Mailbox):
    """The messages to and from the rank `peer` of another host.

    `key_mismatch` says why that rank cannot be sent code, if it cannot. Its own messages may name functions
    only if it `gives_calls`.
    """

    def __init__(
        self,
        link: Link,
        peer: int,
        *,
        outgoing: Direction,
        incoming: Direction,
        key: ClusterKey,
        key_mismatch: str | None,
        gives_calls: bool,
    ) -> None:
        super().__init__(link)
        self.kind = "with the key" if key_mismatch is None else "without the key"
        self._peer = peer
        self._outgoing = outgoing
        self._incoming = incoming
        self._key = key
        self._key_mismatch = key_mismatch
        self._gives_calls = gives_calls

    def check(self, message: Message) -> None:
        if not isinstance(message.tree, NotData):
            return
        if self._key_mismatch is not None:
            raise Unsendable(f"{message.tree}. {KEY_ADVICE}; {self._key_mismatch}")
        super().check(message)

    def post(self, message: Message) -> None:
        self.check(message)
        place = self._outgoing.next_place()
        if isinstance(message.tree, NotData):
            signature = self._key.signature(place, message.pickled)
            self._write(bytearray().join([message.pickled, signature, _CODE]))
        else:
            self._write(message.as_data)

    def fetch(self) -> Any:
        record = memoryview(self._read())
        place = self._incoming.next_place()
        body = record[:-1]
        if record[-1:] == _CODE:
            code = body[:-SIGNATURE_BYTES]
            if not self._key.has_signed(place, code, bytes(body[-SIGNATURE_BYTES:])):
                raise RuntimeError(f"rank {self._peer} sent code that is not signed with {KEY_VARIABLE}")
            return pickle.loads(code)
        try:
            return data.loads(body, with_functions=self._gives_calls)
        except NotData as error:
            raise RuntimeError(f"rank {self._peer} sent a message that is not data: {error}") from None
