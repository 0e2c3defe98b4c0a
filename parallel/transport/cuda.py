"""Communicators for tensors on GPUs. Their messages go through the host."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from parallel.communicator import Communicator
from parallel.transport.groups import LazyGroup
from parallel.transport.host import GroupCommunicator
from parallel.transport.stall import StallDetector

_GRAPH_REGISTER = "NCCL_GRAPH_REGISTER"


def gpu_identity(device: torch.device | int) -> str:
    """The same in every process, whichever GPUs it sees."""
    return str(torch.cuda.get_device_properties(device).uuid)


def require_unregistered_graphs() -> None:
    """Refuse to have NCCL register the buffers of graphs while torch has expandable segments."""
    registers = os.environ.get(_GRAPH_REGISTER, "0")
    for variable in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        settings = os.environ.get(variable, "").replace(" ", "")
        if registers != "0" and "expandable_segments:True" in settings:
            raise ValueError(
                f"{_GRAPH_REGISTER}={registers} cannot go with expandable_segments:True in {variable}, "
                f"because graphs that hold collectives may then read wrong memory; unset {_GRAPH_REGISTER}"
            )


class StagedCommunicator(Communicator):
    """Copies tensors through the host, for ranks that NCCL cannot join, such as two on one GPU."""

    is_staged = True

    def __init__(self, host: GroupCommunicator, device: torch.device) -> None:
        super().__init__(host.rank, host.size)
        self._host = host
        self._device = device

    @property
    def group(self) -> dist.ProcessGroup:  # type: ignore[override]
        return self._host.group

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> Tensor:
        return self._host.all_reduce(tensor.cpu(), op).to(tensor.device)

    def all_gather(self, tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        return self._host.all_gather(tensor.cpu(), sizes).to(tensor.device)

    def send(self, tensor: Tensor, to: int) -> None:
        self._host.send(tensor.cpu(), to)

    def receive(self, shape: Sequence[int], dtype: torch.dtype, source: int) -> Tensor:
        return self._host.receive(shape, dtype, source).to(self._device)

    def post(self, message: Any, to: int) -> None:
        self._host.post(message, to)

    def fetch(self, source: int) -> Any:
        return self._host.fetch(source)


class NcclCommunicator(StagedCommunicator):
    """Each member has a GPU of its own. Collectives can be captured in CUDA graphs.

    Sends to higher and to lower ranks have a group each. On a single stream, two ranks that both send before
    they receive would wait for each other.
    """

    is_staged = False

    def __init__(
        self,
        host: GroupCommunicator,
        device: torch.device,
        up: LazyGroup,
        down: LazyGroup,
        stall: StallDetector,
    ) -> None:
        super().__init__(host, device)
        # By default NCCL registers the buffers of a captured collective, which is unsafe for those in torch's
        # expandable segments. A program can turn those on at any time, so this does not ask whether they are.
        os.environ.setdefault(_GRAPH_REGISTER, "0")
        self._up, self._down, self._stall = up, down, stall
        self._sending: deque[tuple[dist.Work, Tensor]] = deque()

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "max"] = "sum") -> Tensor:
        if tensor.is_cpu:
            return self._host.all_reduce(tensor, op)
        return GroupCommunicator.all_reduce(self._host, tensor, op)

    def all_gather(self, tensor: Tensor, sizes: Sequence[int]) -> Tensor:
        if tensor.is_cpu:
            return self._host.all_gather(tensor, sizes)
        return GroupCommunicator.all_gather(self._host, tensor, sizes)

    def send(self, tensor: Tensor, to: int) -> None:
        while self._sending and self._sending[0][0].is_completed():
            self._sending.popleft()
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device).copy_(tensor.detach())
        group = self._up() if to > self.rank else self._down()
        self._sending.append((group.send([copy], to, 0), copy))

    def receive(self, shape: Sequence[int], dtype: torch.dtype, source: int) -> Tensor:
        tensor = torch.empty(tuple(shape), dtype=dtype, device=self._device)
        group = self._up() if source < self.rank else self._down()
        group.recv([tensor], source, 0).wait()
        return tensor

    def all_to_all(
        self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, int], dtype: torch.dtype
    ) -> dict[int, Tensor]:
        """As a batch, which uses the group's communicator. Lone sends would make one for each pair."""
        received = {
            source: torch.empty(size, dtype=dtype, device=self._device) for source, size in incoming.items()
        }
        operations = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=peer)
            for operation, tensors in ((dist.isend, outgoing), (dist.irecv, received))
            for peer, tensor in tensors.items()
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        return received

    def connect(self) -> None:
        with self._stall.blocked():
            self.all_reduce(torch.zeros(1, device=self._device)).item()

    def connect_stages(self) -> None:
        """NCCL's first send to a peer waits for it. Get that over with for neighbours and the two ends."""
        pairs = [
            pair for pair in combinations(range(self.size), 2) if pair[1] - pair[0] in (1, self.size - 1)
        ]
        with self._stall.blocked():
            for low, high in pairs:
                for source, to in (low, high), (high, low):
                    if self.rank == source:
                        self.send(torch.zeros(1), to)
                    elif self.rank == to:
                        self.receive([1], torch.float32, source)
            while self._sending:
                self._sending.popleft()[0].wait()
