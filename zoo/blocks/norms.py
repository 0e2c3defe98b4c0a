"""Norms of hidden states, and of queries and keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel.collectives import copy_to_tp, reduce_from_tp
from parallel.partition import Heads
from parallel.placement import Placement, Sharded
from zoo.blocks.scope import Scope


class RMSNorm(Sharded):
    """Multiplies by `offset + weight`, if it has a weight.

    `per_head` marks a norm that each rank applies to its own heads.
    """

    token_wise = True
    weight: Tensor | None

    def __init__(
        self,
        at: Scope,
        width: int,
        eps: float,
        offset: float = 0.0,
        per_head: bool = False,
        weight: bool = True,
    ) -> None:
        super().__init__(at)
        self.kernels = at.kernels
        self.eps = eps
        self.offset = offset
        placement = Placement.of(at.region("weight", width), partial=per_head)
        self.declare("weight", placement if weight else None)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.used("weight"), self.eps, self.offset)


class LayerNorm(Sharded):
    """A layer norm. `per_head` marks one that each rank applies to its own heads."""

    token_wise = True
    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        at: Scope,
        width: int,
        eps: float,
        weight: bool = True,
        bias: bool = True,
        per_head: bool = False,
    ) -> None:
        super().__init__(at)
        self.kernels = at.kernels
        self.eps = eps
        for name, is_stored in (("weight", weight), ("bias", bias)):
            placement = Placement.of(at.region(name, width), partial=per_head)
            self.declare(name, placement if is_stored else None)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.layer_norm(x, self.used("weight"), self.used("bias"), self.eps)


class HeadLayerNorm(Sharded):
    """A bias-free layer norm of each query head, or of each KV head if `kv`, with a weight for each."""

    weight: Tensor

    def __init__(self, at: Scope, heads: Heads, eps: float, kv: bool = False) -> None:
        super().__init__(at)
        self.kernels = at.kernels
        self.eps = eps
        region = at.region("weight", heads.kv if kv else heads.query, heads.size)
        local_heads = _rank_heads(heads, at.tp.size, at.tp.rank, kv)
        self.declare("weight", Placement.of(region.narrow(0, local_heads), partial=True))

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.layer_norm(x, self.used("weight"), None, self.eps)


class SpanningRMSNorm(Sharded):
    """An RMS norm of each of `groups` equal runs of `width` values, of which this rank has the `columns`.

    The columns are whole groups, or lie within one group. Where several ranks have the same columns, only the
    first is `counted` in the sum of squares.
    """

    weight: Tensor

    def __init__(
        self, at: Scope, width: int, columns: range, eps: float, *, groups: int = 1, counted: bool = True
    ) -> None:
        super().__init__(at)
        self.kernels = at.kernels
        self.eps = eps
        self.counted = counted
        self.groups = groups
        self.group_width = width // groups
        self.columns = columns
        self.padding = (columns.start, width - columns.stop)
        self.declare("weight", Placement.of(at.region("weight", width).narrow(0, columns), partial=True))

    def forward(self, x: Tensor) -> Tensor:
        local = x.flatten(1)
        weight = self.used("weight")
        if self.at.tp.size <= self.groups:
            normed = self._by_group(local, weight)
        elif self.at.exact:
            normed = self._from_whole_rows(local, weight)
        else:
            normed = self._from_summed_squares(local, weight)
        return normed.view(x.shape)

    def _from_whole_rows(self, local: Tensor, weight: Tensor) -> Tensor:
        """Gives the same bits at any tp, since each value is summed over the ranks with zeros only."""
        whole = self._summed(F.pad(local, self.padding))
        normed = self._by_group(whole, F.pad(weight, self.padding))
        return normed[:, self.columns.start : self.columns.stop]

    def _from_summed_squares(self, local: Tensor, weight: Tensor) -> Tensor:
        """The ranks add up only one number for each token and group."""
        wide = local.float()
        group = self.columns.start // self.group_width
        squares = F.pad(wide.square().sum(1, keepdim=True), (group, self.groups - group - 1))
        mean_square = self._summed(squares)[:, group, None] / self.group_width
        return (wide * torch.rsqrt(mean_square + self.eps) * weight).to(local.dtype)

    def _by_group(self, x: Tensor, weight: Tensor) -> Tensor:
        shape = (-1, self.group_width)
        return self.kernels.rms_norm(x.unflatten(1, shape), weight.view(shape), self.eps).flatten(1)

    def _summed(self, x: Tensor) -> Tensor:
        term = x if self.counted else x * 0
        return copy_to_tp(reduce_from_tp(term, self.at.tp), self.at.tp)


class AllHeadsRMSNorm(SpanningRMSNorm):
    """One norm over all query heads, or all KV heads if `kv`, whichever ranks hold them."""

    def __init__(self, at: Scope, heads: Heads, eps: float, kv: bool = False) -> None:
        heads_by_rank = [_rank_heads(heads, at.tp.size, rank, kv) for rank in range(at.tp.size)]
        local_heads = heads_by_rank[at.tp.rank]
        is_first_holder = heads_by_rank.index(local_heads) == at.tp.rank
        width = (heads.kv if kv else heads.query) * heads.size
        super().__init__(at, width, heads.columns(local_heads), eps, counted=is_first_holder)


def _rank_heads(heads: Heads, tp: int, rank: int, kv: bool) -> range:
    query_heads, kv_heads = heads.shard(tp, rank)
    return kv_heads if kv else query_heads
