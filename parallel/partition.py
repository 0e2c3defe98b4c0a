"""Which heads, columns and layers a rank owns. These are pure functions of integers."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

_LARGEST_BLOCK = 128
# With this many blocks for each part, the one block more that some parts get costs little balance.
_ENOUGH_BLOCKS_PER_PART = 16


def split(total: int, parts: int, index: int) -> range:
    """Part `index` of `range(total)`. Sizes differ by at most one, and the first parts are the larger."""
    size, remainder = divmod(total, parts)
    start = index * size + min(index, remainder)
    if index < remainder:
        size += 1
    return range(start, start + size)


def split_columns(total: int, parts: int, index: int) -> range:
    """Like `split`, but in blocks of up to 128 columns, since kernels are fastest on round sizes."""
    if total < parts:
        raise ValueError(f"a width of {total} cannot be split over tp={parts}")
    block_size = _block_size(total, parts)
    blocks = split(math.ceil(total / block_size), parts, index)
    return range(blocks.start * block_size, min(blocks.stop * block_size, total))


def _block_size(total: int, parts: int) -> int:
    """The largest power of two, up to 128, whose blocks give the parts equal or nearly equal sizes."""
    block_size = _LARGEST_BLOCK
    while block_size > 1:
        is_even = total % (block_size * parts) == 0
        is_nearly_even = total >= _ENOUGH_BLOCKS_PER_PART * block_size * parts
        if is_even or is_nearly_even:
            break
        block_size //= 2
    return block_size


@cache
def column_counts(total: int, parts: int) -> tuple[int, ...]:
    """The size of each part of `split_columns`."""
    return tuple(len(split_columns(total, parts, index)) for index in range(parts))


@dataclass(frozen=True)
class Heads:
    """The heads of an attention layer: `query` of them, over `kv` KV heads, each `size` wide."""

    query: int
    kv: int
    size: int

    def __post_init__(self) -> None:
        if self.query % self.kv:
            raise ValueError(f"{self.query} query heads do not form equal groups over {self.kv} KV heads")

    def shard(self, tp: int, rank: int) -> tuple[range, range]:
        """A rank's query heads and KV heads.

        Each rank gets whole groups, which are a KV head and its query heads. With more ranks than KV heads,
        several ranks hold copies of one KV head and divide its query heads.
        """
        if tp > self.query:
            raise ValueError(f"tp={tp} is more than the model's {self.query} attention heads")
        group_size = self.query // self.kv
        if tp <= self.kv:
            kv_heads = split(self.kv, tp, rank)
            return range(kv_heads.start * group_size, kv_heads.stop * group_size), kv_heads
        kv_head = next(head for head in range(self.kv) if rank in split(tp, self.kv, head))
        ranks_of_head = split(tp, self.kv, kv_head)
        heads_in_group = split(group_size, len(ranks_of_head), ranks_of_head.index(rank))
        return shifted(heads_in_group, kv_head * group_size), range(kv_head, kv_head + 1)

    def columns(self, heads: range) -> range:
        """The columns that `heads` take up in a projection's output."""
        return range(heads.start * self.size, heads.stop * self.size)


def shifted(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)


def split_layers(costs: Sequence[int], pp: int, first: int = 0, last: int = 0) -> list[range]:
    """Each stage's layers, at least one, such that the most costly stage costs as little as it can.

    `costs` has each layer's cost. `first` and `last` are what the end stages bear besides their layers.
    """
    if pp > len(costs):
        raise ValueError(f"pp={pp} is more than the model's {len(costs)} layers")
    costs_with_ends = list(costs)
    costs_with_ends[0] += first
    costs_with_ends[-1] += last
    cost_before = [0, *accumulate(costs_with_ends)]

    # A binary search finds the least limit on a stage's cost for which there is a split.
    low = max(costs_with_ends)
    high = cost_before[-1]
    while low < high:
        middle = (low + high) // 2
        if _stage_boundaries(cost_before, pp, limit=middle):
            high = middle
        else:
            low = middle + 1
    return [range(start, stop) for start, stop in pairwise(_stage_boundaries(cost_before, pp, limit=low))]


def _stage_boundaries(cost_before: Sequence[int], pp: int, limit: int) -> list[int]:
    """Each stage's first layer and then the number of layers, or [] if some stage must cost over `limit`.

    `cost_before[i]` is the cost of all layers before layer i.
    """
    # A stage can start no later than where the stages before it end if each of them is filled to the limit.
    latest_starts = [0]
    for _ in range(pp - 1):
        budget = cost_before[latest_starts[-1]] + limit
        latest_starts.append(bisect_right(cost_before, budget) - 1)

    # From the last stage backwards, each takes as near to an even share of the rest as the limit allows.
    end = len(cost_before) - 1
    boundaries = [end]
    for stage in range(pp - 1, 0, -1):
        # This stage needs a layer, and so does each stage before it.
        starts = range(stage, min(end - 1, latest_starts[stage]) + 1)
        allowed_starts = [start for start in starts if cost_before[end] - cost_before[start] <= limit]
        if not allowed_starts:
            return []
        even_cost_before = cost_before[end] * stage / (stage + 1)
        # Of two starts that are equally near, the later one wins.
        end = min(reversed(allowed_starts), key=lambda start: abs(cost_before[start] - even_cost_before))
        boundaries.append(end)
    return [0, *reversed(boundaries)]
