"""A recurrence under context parallelism: the cp ranks trade shares of the tokens for shares of the heads."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallel.partition import Heads, shifted, split
from parallel.rows import trade_rows
from zoo.core.batch import upload
from zoo.core.context import Context


class HeadShare(NamedTuple):
    """What one cp rank runs over all the tokens, among the heads of its tp rank."""

    keys: range
    values: range
    columns: range  # of each of those value heads


def share_heads(heads: Heads, ranks: int) -> list[HeadShare]:
    """Each rank's share of `heads.query` value heads of `heads.size` columns, over `heads.kv` key heads.

    With more ranks than value heads, several divide one head's columns, which a recurrence never mixes.
    """
    if ranks > heads.query * heads.size:
        raise ValueError(
            f"cp={ranks} is more than the {heads.query * heads.size} recurrent value columns of a tp rank"
        )
    sharers = min(ranks, heads.query)
    shares = []
    for sharer in range(sharers):
        values, keys = heads.shard(sharers, sharer)
        parts = len(split(ranks, sharers, sharer))
        shares += [HeadShare(keys, values, split(heads.size, parts, part)) for part in range(parts)]
    return shares


def value_columns(share: HeadShare, value_size: int) -> range:
    """A share's columns among those of all the value heads."""
    first = share.values.start * value_size + share.columns.start
    return shifted(range(len(share.values) * len(share.columns)), first)


def to_columns(
    tensors: Sequence[Tensor], columns: Sequence[Sequence[range]], context: Context
) -> list[Tensor]:
    """From this rank's tokens of `tensors` to all tokens of some of their columns, in one all-to-all.

    Rank r gets the columns `columns[r][i]` of `tensors[i]`. Several ranks may get the same.
    """
    rank = context.cp.rank
    widths = [sum(map(len, spans)) for spans in columns]
    *offsets, _ = accumulate((tensor.shape[1] for tensor in tensors), initial=0)
    chosen = []
    for spans in columns:
        chosen += [np.arange(span.start, span.stop) for span in map(shifted, spans, offsets)]
    # Each slice would make a gradient as large as its whole tensor, and there would be one for each rank.
    by_rank = torch.cat(list(tensors), 1).index_select(1, upload(np.concatenate(chosen), context.device))
    blocks = by_rank.split(widths, 1)
    sent = [block.numel() for block in blocks]
    received = [count * widths[rank] for count in context.counts]
    arrived = trade_rows(torch.cat([block.flatten() for block in blocks]), context.cp, sent, received)
    parts = arrived.view(-1, widths[rank]).split([len(span) for span in columns[rank]], 1)
    return [part.index_select(0, context.order) for part in parts]


def to_tokens(whole: Tensor, widths: Sequence[int], context: Context) -> Tensor:
    """From all tokens of `widths[r]` columns on each rank r, to this rank's tokens of them side by side."""
    tokens = context.counts[context.cp.rank]
    sent = [count * whole.shape[1] for count in context.counts]
    received = [tokens * width for width in widths]
    arrived = trade_rows(whole.index_select(0, context.rows_by_rank).flatten(), context.cp, sent, received)
    return torch.cat([block.view(tokens, -1) for block in arrived.split(received)], 1)
