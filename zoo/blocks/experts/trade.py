"""The trade: tokens go by all-to-all to the ranks that hold their experts, and the results come back.

A *choice* is one of a token's experts. A token travels once to each rank that it needs, as a *row*, however
many of its choices are there. That rank returns one row too, which is the weighted sum of those choices.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel.partition import split
from parallel.rows import trade_rows
from zoo.blocks.scope import Scope
from zoo.kernels.autograd.operation import with_backward

# Takes `[choices, 1, width]`, with local experts and weights of `[choices, 1]`, and gives weighted outputs.
Compute = Callable[[Tensor, Tensor, Tensor], Tensor]


class Counts(NamedTuple):
    """What one rank sends and receives in a trade. Each list has an entry for each of the `ep` ranks."""

    sent_rows: list[int]
    sent_choices: list[int]
    received_rows: list[int]
    received_choices: list[int]
    needs_gradients: bool  # on any of the ranks


class Trade:
    """The trade for the `count` experts at `at`. All `at.ep` ranks must call it at once."""

    def __init__(self, at: Scope, count: int) -> None:
        self.at = at
        self.ep = at.ep
        self.count = count
        self._first_expert = split(count, at.ep.size, at.ep.rank).start
        self._tag = zlib.crc32(at.key.encode())

    def __call__(
        self, x: Tensor, experts: Tensor, weights: Tensor, slots: Tensor, compute: Compute, is_trained: bool
    ) -> Tensor:
        """The sum of each token's `experts` by its `weights`. `x` may have no tokens.

        `slots` are the tokens' adapter slots. `is_trained` says whether this rank's experts need gradients.
        """
        needs_gradients = torch.is_grad_enabled() and (is_trained or x.requires_grad or weights.requires_grad)
        counts = self.exchange_counts(experts, needs_gradients)
        if counts.needs_gradients:
            # The backward pass trades too. A rank whose own experts are frozen or absent must reach it.
            x = _requiring_gradient(x)
            weights = _requiring_gradient(weights)

        # The choices go in the order of their ranks, and for each rank in the order of their tokens.
        ranks, order = self._ranks_holding(experts).flatten().sort(stable=True)
        tokens = order // experts.shape[1]
        starts_row = (ranks * len(x) + tokens).diff(prepend=ranks.new_full([1], -1)) != 0
        row_tokens = tokens.new_empty(sum(counts.sent_rows)).scatter_(0, starts_row.cumsum(0) - 1, tokens)
        # float32 holds these small integers exactly, so one message carries them with the weights.
        columns = [weights.flatten()[order], experts.flatten()[order], starts_row, slots.flatten()[tokens]]
        choices = torch.stack([column.float() for column in columns], 1)

        choices = trade_rows(choices, self.ep, counts.sent_choices, counts.received_choices)
        # One name serves each step, so that its rows are freed as soon as the next step has them.
        rows = _copy_rows(x, row_tokens)
        rows = trade_rows(rows, self.ep, counts.sent_rows, counts.received_rows)
        rows = self._serve(rows, choices, compute)
        rows = trade_rows(rows, self.ep, counts.received_rows, counts.sent_rows)
        # This keeps a tensor for the backward pass on every rank. A checkpointed layer is run again only as
        # far as the last tensor that it keeps, so all ranks then repeat the whole trade.
        return _sum_copies(rows, row_tokens, len(x))

    def exchange_counts(self, experts: Tensor, needs_gradients: bool) -> Counts:
        """Tell each rank how much it gets. This is the only place where the host reads a tensor's values."""
        size = self.ep.size
        ranks = self._ranks_holding(experts)
        by_token = ranks.new_zeros(len(ranks), size).scatter_add_(1, ranks, torch.ones_like(ranks))
        constants = [ranks.new_full([size], value) for value in (int(needs_gradients), self._tag)]
        sent = torch.stack([by_token.count_nonzero(0), by_token.sum(0), *constants], 1)
        received = self.ep.all_to_all_rows(sent, [1] * size, [1] * size)
        sent_rows, sent_choices, rows, choices, needs, tags = torch.cat([sent[:, :2], received], 1).T.tolist()
        if set(tags) != {self._tag}:
            raise RuntimeError(
                f"this rank has reached {self.at.key}, but another has reached other experts; under "
                "expert_parallel each pass must call every ExpertWeights once, in the order of their modules"
            )
        return Counts(sent_rows, sent_choices, rows, choices, any(needs))

    def _ranks_holding(self, experts: Tensor) -> Tensor:
        """The inverse of `split`, by which the first `larger` ranks hold one expert more than the others."""
        size, larger = divmod(self.count, self.ep.size)
        ranks = torch.maximum(experts // (size + 1), (experts - larger) // max(size, 1))
        return ranks.clamp(min=0)  # any rank gives zeros for the expert -1

    def _serve(self, rows: Tensor, choices: Tensor, compute: Compute) -> Tensor:
        """For each row that has come, the weighted sum of its choices."""
        weights = choices[:, :1].contiguous()
        if not len(rows):
            return (rows * weights).to(rows.dtype)  # the backward pass must reach both messages
        experts, starts_row, slots = choices.detach()[:, 1:].long().T.contiguous()
        choice_rows = starts_row.cumsum(0) - 1
        local_experts = experts[:, None] - self._first_expert
        adapters = self.at.adapters
        # In training, all replicas' tokens have the same adapter.
        with adapters.only(adapters.slots if self.at.trainable else slots[:, None]):
            outputs = compute(_copy_rows(rows, choice_rows).unsqueeze(1), local_experts, weights)
        return _sum_copies(outputs.squeeze(1), choice_rows, len(rows))


def _requiring_gradient(x: Tensor) -> Tensor:
    return x if x.requires_grad else x.detach().requires_grad_()


def _copy_rows(x: Tensor, sources: Tensor) -> Tensor:
    """`x[sources]`."""
    count = len(x)
    return with_backward(
        lambda x: x.index_select(0, sources),
        [x],
        lambda grad, sources: [_add_by_source(grad, sources, count)],
        lambda _: [sources],
    )


def _sum_copies(copies: Tensor, sources: Tensor, count: int) -> Tensor:
    """`count` rows, each the sum of the `copies` that have it as their source."""
    return with_backward(
        lambda copies: _add_by_source(copies, sources, count),
        [copies],
        lambda grad, sources: [grad.index_select(0, sources)],
        lambda _: [sources],
    )


def _add_by_source(copies: Tensor, sources: Tensor, count: int) -> Tensor:
    """Unlike `index_add`, this sums in float32, and in the same order every time on a GPU too."""
    if not count:
        return copies.new_empty(copies.shape)
    sorted_sources, order = sources.sort(stable=True)
    starts = torch.searchsorted(sorted_sources, torch.arange(count, device=sources.device))
    return F.embedding_bag(order, copies.detach(), starts, mode="sum")
