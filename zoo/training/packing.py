"""Packing samples into micro-batches."""

import heapq
import math
from collections.abc import Sequence

from parallel.mesh import Layout


def pack(sizes: Sequence[int], budget: int, layout: Layout, least: int = 1) -> list[list[int]]:
    """Divide items of these `sizes`, in tokens, into micro-batches. Returns the item indices of each.

    The micro-batches are about equally full, and hold at most `budget` tokens unless one item exceeds that.
    Replica r takes every dp-th micro-batch from the r-th on. All replicas get equally many, so some may be
    empty. A replica gets `least` or more, and if there are enough items, one for each pipeline stage.

    The cp ranks divide each micro-batch evenly afterwards, so their number plays no part here.
    """
    tokens = sum(min(size, budget) for size in sizes)
    batches_to_fill_stages = min(layout.pp, math.ceil(len(sizes) / layout.dp))
    batches_per_replica = max(math.ceil(tokens / (budget * layout.dp)), batches_to_fill_stages, least)
    batches: list[list[int]] = [[] for _ in range(batches_per_replica * layout.dp)]

    # Each item, from the longest down, goes to the emptiest micro-batch.
    loads = [(0, index) for index in range(len(batches))]  # a heap of (tokens, micro-batch)
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        lightest_load, _ = loads[0]
        if lightest_load > 0 and lightest_load + sizes[item] > budget:
            for _ in range(layout.dp):
                heapq.heappush(loads, (0, len(batches)))
                batches.append([])
        load, index = loads[0]
        heapq.heapreplace(loads, (load + sizes[item], index))
        batches[index].append(item)
    return [sorted(batch) for batch in batches]
