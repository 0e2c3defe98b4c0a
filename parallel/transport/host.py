"""Communicators for tensors in the host's memory."""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from parallel.communicator import Communicator
from parallel.transport import wire
from parallel.transport.groups import LazyGroup
from parallel.transport.links import Link
from parallel.transport.segment import Segment, library

STREAMS = TENSORS, MESSAGES = range(2)
REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}
_NATIVE_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class GroupCommunicator(Communicator):
    """Collectives go through a torch group. `links[stream, peer]` carry the rest."""

    def __init__(self, rank: int, size: int, group: LazyGroup, links: Mapping[tuple[int, int], Link]) -> None:
        super().__init__(rank, size)
        self._group = group
        self._links = links

    @property
    def group(self) -> dist.ProcessGroup:  # type: ignore[override]
        """Made on first use, so every member must ask for it."""
        return self._group()

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> Tensor:
        if self.size == 1:
            return tensor
        widen = tensor.is_cpu and tensor.dtype in _NATIVE_DTYPES
        total = (tensor.float() if widen else tensor).contiguous()
        dist.all_reduce(total.detach(), REDUCTIONS[op], self.group)
        return total.to(tensor.dtype)

    def all_gather(self, tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        self._check_share(tensor, sizes)
        if self.size == 1:
            return tensor
        # Gloo wants equal sizes, and knows bytes but not every dtype.
        padded = tensor.new_empty((self.size + 1, *tensor.shape[:-1], max(sizes)))
        padded[-1, ..., : sizes[self.rank]] = tensor.detach()
        if padded.numel():
            *theirs, mine = padded.view(self.size + 1, -1).view(torch.uint8)
            dist.all_gather(theirs, mine, self.group)
        return torch.cat([padded[rank, ..., :size] for rank, size in enumerate(sizes)], -1)

    def send(self, tensor: Tensor, to: int) -> None:
        self._links[TENSORS, to].write(tensor.detach().contiguous())

    def receive(self, shape: Sequence[int], dtype: torch.dtype, source: int) -> Tensor:
        link = self._links[TENSORS, source]
        tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
        if (length := link.read_length()) != tensor.nbytes:
            raise RuntimeError(f"expected {dtype} of shape {list(shape)}, but {length} bytes were sent")
        link.read(tensor)
        return tensor

    def post(self, message: Any, to: int) -> None:
        self._links[MESSAGES, to].write(torch.frombuffer(wire.dumps(message), dtype=torch.uint8))

    def fetch(self, source: int) -> Any:
        link = self._links[MESSAGES, source]
        data = bytearray(link.read_length())
        link.read(torch.frombuffer(data, dtype=torch.uint8))
        return pickle.loads(data)

    def _check_share(self, tensor: Tensor, sizes: Sequence[int]) -> None:
        if len(sizes) != self.size or tensor.shape[-1] != sizes[self.rank]:
            raise ValueError(f"shape {list(tensor.shape)} is not share {self.rank} of {self.size} in {sizes}")


class SharedCommunicator(GroupCommunicator):
    """All members are on one host. A collective is one native call, which can be recorded and replayed."""

    def __init__(
        self, rank: int, size: int, group: LazyGroup, links: Mapping[tuple[int, int], Link], segment: Segment
    ) -> None:
        super().__init__(rank, size, group, links)
        self._call: Callable[..., int] = segment.call

    @property
    def group(self) -> dist.ProcessGroup:  # type: ignore[override]
        if self._group.made is None:
            # Meet first, for Gloo would give up on a member that is only late.
            self.all_reduce(torch.zeros(1, dtype=torch.float32, device="cpu"))
        return self._group()

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> Tensor:
        dtype = _NATIVE_DTYPES.get(tensor.dtype)
        if dtype is None:
            return super().all_reduce(tensor, op)
        tensor = tensor.contiguous()
        self._call(library().all_reduce, tensor, tensor.numel(), dtype, op == "max")
        return tensor

    def all_gather(self, tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        self._check_share(tensor, sizes)
        rows = tensor.shape[:-1]
        whole = torch.empty((*rows, sum(sizes)), dtype=tensor.dtype, device="cpu")
        widths = [size * tensor.itemsize for size in sizes]
        self._call(library().all_gather, tensor.contiguous(), whole, math.prod(rows), *widths)
        return whole
