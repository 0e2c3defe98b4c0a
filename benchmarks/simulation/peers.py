"""The other ranks of the job, as torch's fake process group, and the bytes that this rank sends them."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch._ops import OpOverload
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.simulation import values
from benchmarks.simulation.operations import tensors_in
from benchmarks.simulation.tensors import GPU
from parallel.mesh import Layout, Mesh
from parallel.partition import split
from parallel.transport.cuda import NcclCommunicator
from parallel.transport.host import GroupCommunicator, Links
from parallel.transport.stall import StallDetector
from zoo.blocks.experts.trade import Counts, Trade

_GPUS_PER_HOST = 8


class _FakeGroup:
    """In the place of a `LazyGroup`."""

    def __init__(self, members: list[int]) -> None:
        self._group = dist.new_group(members, backend="fake")

    def get(self) -> dist.ProcessGroup:
        return self._group


class _Communicator(NcclCommunicator):
    """Tensors take NCCL's path, with all its buffers. The peers' Python values are like this rank's."""

    def __init__(self, members: list[int], rank: int) -> None:
        group: Any = _FakeGroup(members)
        host = GroupCommunicator(members.index(rank), len(members), group, Links({}, {}))
        super().__init__(host, GPU, group, group, StallDetector())

    def all_gather_objects(self, message: Any) -> list[Any]:
        return [message] * self.size

    def all_reduce_objects(self, value: Any, merge: Any) -> Any:
        return value


class Peers:
    """Stands for the `Rank` that a runtime is given. Its job fills hosts of eight GPUs in order."""

    def __init__(self, index: int, size: int) -> None:
        self.index = index
        self.size = size
        self.sent_bytes: Counter[str] = Counter()  # by the name of a mesh's group
        self._names: dict[str, str] = {}  # by torch's name for the group

    @contextmanager
    def joined(self) -> Iterator[None]:
        dist.init_process_group("fake", store=FakeStore(), rank=self.index, world_size=self.size)
        try:
            with (
                patch.object(dist.Work, "is_completed", lambda work: True),  # no peer keeps a send waiting
                patch.object(Trade, "exchange_counts", _balanced_counts),
            ):
                yield
        finally:
            dist.destroy_process_group()

    def mesh(self, layout: Layout, device: Any) -> Mesh:
        hosts = [rank - rank % _GPUS_PER_HOST for rank in range(layout.size)]
        mesh = Mesh.build(layout, self.index, GPU, partial(_Communicator, rank=self.index), hosts)
        for field in fields(mesh):
            group = getattr(mesh, field.name)
            if isinstance(group, _Communicator):
                self._names.setdefault(group.group.group_name, field.name)
        return mesh

    def communicate(self, operation: OpOverload, args: tuple[Any, ...]) -> Any:
        """Count a collective's bytes, as a ring would send them. No tensor that is real is changed."""
        name = operation.overloadpacket.__name__
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        if sent := _sent_bytes(name, args, group):
            self.sent_bytes[self._names[group.group_name]] += sent
        if name != "send":
            for output in tensors_in([args[0]]):
                values.forget(output)
        work = FakeWork().boxed()
        return work if len(operation._schema.returns) == 1 else (args[0], work)


def _sent_bytes(name: str, args: tuple[Any, ...], group: dist.ProcessGroup) -> int:
    others = group.size() - 1
    first_bytes, second_bytes = (sum(tensor.nbytes for tensor in tensors_in([arg])) for arg in args[:2])
    match name:
        case "recv_":
            return 0
        case "send":
            return first_bytes
        case "allreduce_":
            return 2 * first_bytes * others // group.size()
        case "allgather_" | "_allgather_base_":
            return first_bytes * others // group.size()
        case "reduce_scatter_" | "_reduce_scatter_base_":
            return second_bytes - first_bytes
        case "alltoall_base_":
            return second_bytes - _kept_rows(args, group).nbytes
    raise NotImplementedError(f"the traffic of {name} is not simulated")


def _balanced_counts(trade: Trade, experts: torch.Tensor, needs_gradients: bool) -> Counts:
    """What is expected if tokens choose their experts at random, and all ranks have equally many."""
    tokens, chosen = experts.shape
    size = trade.ep.size
    rows = []
    choices = []
    for rank in range(size):
        held = split(trade.count, size, rank)
        # Rounded in this way, the ranks' choices add up to all of them.
        first, last = (tokens * chosen * expert // trade.count for expert in (held.start, held.stop))
        choices.append(last - first)
        chance_of_none = math.comb(trade.count - len(held), chosen) / math.comb(trade.count, chosen)
        rows.append(min(math.ceil(tokens * (1 - chance_of_none)), choices[-1]))
    here = trade.ep.rank
    return Counts(rows, choices, [rows[here]] * size, [choices[here]] * size, needs_gradients)


def _kept_rows(args: tuple[Any, ...], group: dist.ProcessGroup) -> torch.Tensor:
    """What an all-to-all sends to this rank itself."""
    _, rows, _, _, counts, *_ = args
    counts = counts or [len(rows) // group.size()] * group.size()
    return rows.narrow(0, sum(counts[: group.rank()]), counts[group.rank()])
