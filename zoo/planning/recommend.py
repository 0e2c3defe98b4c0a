"""Which layouts fit in a given memory, and which of them to choose."""

import os
from collections import Counter
from collections.abc import Sequence

import torch

from parallel.launch import launched_size
from parallel.resources import total_memory
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.planning.plan import Plan, Planner

_HOST_GPUS = 8  # tp needs the fast links within a host
_SPARE = 0.25  # the share of memory worth keeping for the cache
_RANK_COUNTS = [1, 2, 3, 4, 6, *(2**power for power in range(3, 11))]


def size_text(size: float) -> str:
    unit, scale = next(
        ((u, s) for u, s in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if size >= s), ("kB", 1e3)
    )
    return f"{size / scale:.1f} {unit}"


def recommend(plans: Sequence[Plan], memory: int) -> tuple[Plan, str] | None:
    """The layout to use and the reason, or None if none fits."""
    fitting = [plan for plan in plans if plan.peak_bytes < memory]
    fitting = [plan for plan in fitting if plan.tp <= _HOST_GPUS] or fitting
    if not fitting:
        return None
    roomy = [plan for plan in fitting if plan.peak_bytes <= memory * (1 - _SPARE)]
    if not roomy:
        best = min(fitting, key=lambda plan: plan.peak_bytes)
        return (
            best,
            f"all layouts are tight, and this leaves the most room, {size_text(memory - best.peak_bytes)}",
        )
    best = min(roomy, key=lambda plan: (plan.tp * plan.pp, not _even(plan), plan.pp))
    reason = f"it splits the model least while every rank keeps at least {_SPARE:.0%} of its memory free"
    if best.tp > 1:
        reason += ", and tp shortens each token's time where pp does not"
    return best, reason


def _even(plan: Plan) -> bool:
    return len({len(rank.heads) for rank in plan.ranks}) == 1


def smallest_fitting(planner: Planner, memory: int) -> Plan | None:
    """A layout on few ranks of `memory` each, or None if no number of them will do."""
    least = planner.blueprint.weight_count * planner.least_weight_bytes / memory
    for ranks in _RANK_COUNTS:
        if ranks >= least and (found := recommend(list(planner.plans(ranks, False, _HOST_GPUS)), memory)):
            return found[0]
    return None


def require_fit(
    blueprint: Blueprint, options: RankOptions, memory: int | None, draft: Blueprint | None
) -> None:
    """Refuse a layout whose weights, training state and cache exceed the memory, by default the device's."""
    layout = blueprint.layout
    launched = launched_size() is not None and layout.size > 1
    local = min(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), layout.size) if launched else layout.size
    # For each rank, the memory that it draws on.
    if options.on_gpu:
        # Launched ranks may each see other GPUs under one name.
        pools = [
            str(rank) if name == "cuda" or launched else name for rank, name in enumerate(options.devices)
        ]
        limit = memory or _gpu_memory(options, launched)
    else:
        pools = [str(rank if memory else rank // local) for rank in range(layout.size)]
        limit = memory or total_memory()
    cache = options.cache_bytes or 0
    # Nothing takes more than this, so most loads need no plan.
    drafting = draft.weight_count * draft.dtype.itemsize if draft else 0
    if (blueprint.weight_count * 32 + cache + drafting) * layout.size < limit:
        return
    planner = Planner.of_load(blueprint, options)
    needs: Counter[str] = Counter()
    for pool, rank in zip(pools, planner.plan(layout).ranks, strict=True):
        needs[pool] += rank.held_bytes + rank.working.gathered + cache  # the rest depends on the calls
        if rank.layers.stop == blueprint.family.depth and rank.heads.start == 0:  # it samples
            needs[pool] += drafting
    if (need := max(needs.values())) <= limit:
        return
    holder = "rank" if memory else "GPU" if options.on_gpu else "host"
    other = smallest_fitting(planner, left) if (left := limit - cache - drafting) > 0 else None
    advice = f"tp={other.tp}, pp={other.pp} would fit" if other else "no layout would fit"
    raise ValueError(
        f"tp={layout.tp}, pp={layout.pp} needs {size_text(need)} of memory on one {holder}, which has "
        f"{size_text(limit)}; {advice}{'' if memory else f' with a {holder} for each rank'}"
        f"{f', at cache_bytes={cache}' if cache else ''}"
    )


def _gpu_memory(options: RankOptions, launched: bool) -> int:
    count, indices = torch.cuda.device_count(), [torch.device(name).index for name in options.devices]
    if launched:  # only the ranks know which GPUs they have, and they refuse too few
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    indices = [rank if index is None else index for rank, index in enumerate(indices)]
    if (needed := max(indices) + 1) > count:
        raise ValueError(f"the layout needs {needed} GPUs on this host, which has {count}")
    if options.devices == ("cuda",):
        indices = [torch.cuda.current_device()]
    return min(torch.cuda.get_device_properties(index).total_memory for index in set(indices))
