"""The check, before a load allocates anything, that the model fits in the memory at hand."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from parallel.launch import launched_size
from parallel.resources import total_memory
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.planning.plan import size_text
from zoo.planning.planner import Planner
from zoo.planning.recommend import smallest_fitting

_MOST_BYTES_PER_WEIGHT = 32  # with every copy, gradient and moment that training keeps


class _Memories(NamedTuple):
    """The memories that the ranks draw on. Several ranks may share one."""

    holder: str  # what has such a memory: a rank, a GPU or a host
    size: int
    by_rank: Sequence[Hashable]  # a label of each rank's memory


def require_fit(
    blueprint: Blueprint, options: RankOptions, memory: int | None, draft: Blueprint | None
) -> None:
    """Refuse a layout whose weights, training state and cache exceed `memory`, by default the device's."""
    layout = blueprint.layout
    memories = _memories(options, layout.size, memory)
    cache_bytes = options.cache_bytes or 0
    draft_weights = draft.weight_count if draft else 0
    most_for_a_rank = (blueprint.weight_count + draft_weights) * _MOST_BYTES_PER_WEIGHT + cache_bytes
    if most_for_a_rank * layout.size < memories.size:
        return  # most loads are so far from the limit that they need no plan

    planner = Planner(blueprint, options, draft)
    needs: Counter[Hashable] = Counter()
    for label, rank in zip(memories.by_rank, planner.plan(layout).ranks, strict=True):
        # The rest of the working memory depends on the calls, and so is no reason to refuse.
        needs[label] += rank.held_bytes + rank.working.gathered + cache_bytes
    need = max(needs.values())
    if need <= memories.size:
        return

    room = memories.size - cache_bytes
    fitting = smallest_fitting(planner, room) if room > 0 else None
    advice = f"tp={fitting.tp}, pp={fitting.pp} would fit" if fitting else "no layout would fit"
    if not memory:
        advice += f" with a {memories.holder} for each rank"
    if cache_bytes:
        advice += f", at cache_bytes={cache_bytes}"
    raise ValueError(
        f"tp={layout.tp}, pp={layout.pp} needs {size_text(need)} of memory on one {memories.holder}, "
        f"which has {size_text(memories.size)}; {advice}"
    )


def _memories(options: RankOptions, rank_count: int, memory: int | None) -> _Memories:
    ranks = range(rank_count)
    is_launched = launched_size() is not None and rank_count > 1
    if options.on_gpu:
        # A bare "cuda" gives each rank its own GPU. Launched ranks may see different GPUs under one name.
        gpus = [rank if name == "cuda" or is_launched else name for rank, name in enumerate(options.devices)]
        if memory:
            return _Memories("rank", memory, gpus)
        return _Memories("GPU", _smallest_gpu_bytes(options, is_launched), gpus)
    if memory:
        return _Memories("rank", memory, ranks)
    ranks_on_a_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_launched else rank_count
    return _Memories("host", total_memory(), [rank // ranks_on_a_host for rank in ranks])


def _smallest_gpu_bytes(options: RankOptions, is_launched: bool) -> int:
    # Only launched ranks themselves know which GPUs they have, and they refuse too few.
    if is_launched:
        return _gpu_bytes(torch.cuda.current_device())
    indices = set()
    for rank, name in enumerate(options.devices):
        index = torch.device(name).index
        indices.add(rank if index is None else index)
    needed = max(indices) + 1
    if needed > torch.cuda.device_count():
        raise ValueError(
            f"the layout needs {needed} GPUs on this host, which has {torch.cuda.device_count()}"
        )
    if options.devices == ("cuda",):  # a lone rank takes the program's current GPU
        return _gpu_bytes(torch.cuda.current_device())
    return min(map(_gpu_bytes, indices))


def _gpu_bytes(index: int) -> int:
    return torch.cuda.get_device_properties(index).total_memory
