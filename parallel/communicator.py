"""What a group of ranks can do together, whatever carries the bytes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor


class Refusal(Exception):
    """Raised by all ranks at once for an `error` that left them in step, so that the model lives on."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Communicator:
    """A group of ranks. This base stands for one rank of it without reaching the others.

    That is all that a group of one needs, and lets a model be laid out with no processes. Ranks are numbered
    within the group. Between two ranks, tensors arrive in the order sent, and so do messages.
    """

    group: Any = None  # the torch process group, for torch's own tools
    is_staged = False  # whether a GPU's tensors go through the host, which no graph can capture

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> Tensor:
        """The same bits on every rank. May overwrite `tensor`."""
        raise NotImplementedError

    def all_gather(self, tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        """Join the ranks' tensors along the last axis, where rank r's has `sizes[r]` entries."""
        raise NotImplementedError

    def send(self, tensor: Tensor, to: int) -> None:
        """Never waits for the receiver. The caller may overwrite `tensor` at once."""
        raise NotImplementedError

    def receive(self, shape: Sequence[int], dtype: torch.dtype, source: int) -> Tensor:
        raise NotImplementedError

    def all_to_all(
        self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, int], dtype: torch.dtype
    ) -> dict[int, Tensor]:
        """Send a flat tensor to some ranks, and receive that many entries from some.

        It may wait for them, so all ranks must make their trades with each other in one order.
        """
        for to, tensor in outgoing.items():
            self.send(tensor, to)
        return {source: self.receive([size], dtype, source) for source, size in incoming.items()}

    def connect(self) -> None:
        """Set up now what a first collective or trade would. Every member must ask at once."""

    def post(self, message: Any, to: int) -> None:
        """Send a Python value, which may hold CPU tensors. Never waits for the receiver."""
        raise NotImplementedError

    def fetch(self, source: int) -> Any:
        raise NotImplementedError

    def broadcast(self, message: Any = None, source: int = 0) -> Any:
        """`source`'s message, on every rank."""
        if self.rank != source:
            return self.fetch(source)
        for rank in range(self.size):
            if rank != source:
                self.post(message, rank)
        return message

    def gather_objects(self, message: Any) -> list[Any]:
        """Every rank's message on rank 0, and an empty list elsewhere."""
        if self.rank:
            self.post(message, 0)
            return []
        return [message, *(self.fetch(rank) for rank in range(1, self.size))]

    def all_gather_objects(self, message: Any) -> list[Any]:
        """Every rank's message on every rank."""
        return self.broadcast(self.gather_objects(message))

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block, which must not communicate, raises on any rank, all of them raise a `Refusal`."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        for found in self.all_gather_objects(failure):
            if found is not None:
                raise Refusal(found)
