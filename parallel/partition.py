"""Which heads and columns a rank owns. These are pure functions of integers."""

import math
from dataclasses import dataclass
from functools import cache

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
