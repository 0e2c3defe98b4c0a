"""Collectives on tensors whose rows are divided among ranks, each with its backward pass.

The rows are tokens. Ranks may have unequal numbers of them, and some may have none.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parallel.communicator import Communicator

_Map = Callable[[Tensor], Tensor]


class _Linear(torch.autograd.Function):
    """A map between the ranks' tensors, whose backward pass is another such map."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Map, backward: _Map) -> Tensor:
        ctx.map_back = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.map_back(grad), None, None


def linear_map(x: Tensor, forward: _Map, backward: _Map) -> Tensor:
    """`forward(x)`, whose gradient `backward` takes back to `x`."""
    return _Linear.apply(x, forward, backward) if x.requires_grad else forward(x)


def rows_of_rank(whole: Tensor, counts: Sequence[int], rank: int) -> Tensor:
    return whole.narrow(0, sum(counts[:rank]), counts[rank])


def gather_rows(share: Tensor, group: Communicator, counts: Sequence[int]) -> Tensor:
    """All ranks' rows, for each rank to do different work on. Their gradients are therefore summed."""
    gather = partial(group.all_gather_rows, counts=counts)
    return linear_map(share, gather, partial(group.reduce_scatter_rows, counts=counts))


def join_rows(share: Tensor, group: Communicator, counts: Sequence[int]) -> Tensor:
    """All ranks' rows, for every rank to do the same work on, which gives each the whole gradient."""
    gather = partial(group.all_gather_rows, counts=counts)
    return linear_map(share, gather, lambda grad: rows_of_rank(grad, counts, group.rank).clone())


def divide_rows(whole: Tensor, group: Communicator, counts: Sequence[int]) -> Tensor:
    """This rank's rows of a tensor that all ranks hold. Each gets back the whole gradient."""
    gather = partial(group.all_gather_rows, counts=counts)
    return linear_map(whole, lambda x: rows_of_rank(x, counts, group.rank).clone(), gather)


def sum_rows(term: Tensor, group: Communicator, counts: Sequence[int]) -> Tensor:
    """This rank's rows of the sum of the ranks' terms."""
    gather = partial(group.all_gather_rows, counts=counts)
    return linear_map(term, partial(group.reduce_scatter_rows, counts=counts), gather)


def trade_rows(rows: Tensor, group: Communicator, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    """Send the next `sent[r]` rows to rank r, and return the `received[r]` rows that each rank r sends."""
    there = partial(group.all_to_all_rows, sent=sent, received=received)
    return linear_map(rows, there, partial(group.all_to_all_rows, sent=received, received=sent))
