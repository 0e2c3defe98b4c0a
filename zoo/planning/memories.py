"""The memories that a model's ranks draw on: those that the caller gave, and the hosts' and the GPUs'."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from parallel.resources import total_memory
from zoo.core.devices import is_gpu
from zoo.core.rank_options import RankOptions


class Hardware(NamedTuple):
    """The host or the GPU that a rank's weights go to. Ranks that share one describe it alike."""

    holder: str  # "host" or "GPU"
    identity: str
    size: int


class Memory(NamedTuple):
    holder: str  # what has it: a rank, a GPU or a host
    size: int
    ranks: Sequence[int]


def memories_of(options: RankOptions, hardware: Sequence[Hardware] | None = None) -> list[Memory]:
    """A rank with a `memory` has that much to itself. The others share what is left of their `hardware`.

    Without `hardware`, as in a plan, nothing limits those others.
    """
    given = {rank: size for rank, size in enumerate(options.memory_sizes) if size}
    memories = [Memory("rank", size, [rank]) for rank, size in given.items()]
    sharers = defaultdict(list)
    for rank, piece in enumerate(hardware or ()):
        sharers[piece].append(rank)
    for piece, ranks in sharers.items():
        if others := [rank for rank in ranks if rank not in given]:
            taken = sum(given.get(rank, 0) for rank in ranks)
            memories.append(Memory(piece.holder, max(piece.size - taken, 0), others))
    return memories


def host_hardware(identity: str = "") -> Hardware:
    return Hardware("host", identity, total_memory())


def gpu_hardware(index: int) -> Hardware:
    properties = torch.cuda.get_device_properties(index)
    return Hardware("GPU", str(properties.uuid), properties.total_memory)


def local_hardware(devices: Sequence[str]) -> list[Hardware]:
    """That of each rank, if all are on this host and are this process or its workers."""
    gpu_ranks = [rank for rank, device in enumerate(devices) if is_gpu(device)]
    indices = {}
    for place, rank in enumerate(gpu_ranks):
        index = torch.device(devices[rank]).index
        indices[rank] = place if index is None else index
    if indices and max(indices.values()) >= torch.cuda.device_count():
        needed = max(indices.values()) + 1
        raise ValueError(
            f"the layout needs {needed} GPUs on this host, which has {torch.cuda.device_count()}"
        )
    if tuple(devices) == ("cuda",):  # a lone rank takes the program's current GPU
        indices[0] = torch.cuda.current_device()

    hardware = {rank: gpu_hardware(index) for rank, index in indices.items()}
    if len(hardware) < len(devices):
        hardware = dict.fromkeys(range(len(devices)), host_hardware()) | hardware
    return [hardware[rank] for rank in range(len(devices))]
