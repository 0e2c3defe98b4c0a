"""What attention kernels are given, and the plain computation that they must match."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.core.batch import PAGE as PAGE
from zoo.core.batch import Sequences as Sequences

FP8 = torch.float8_e4m3fn
NO_KEYS = -1e30  # the log-sum-exp of a padding row; finite, so that differences of it are not NaN
_QUERY_BLOCK = 256  # keeps the scores' memory linear in the length


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention on this rank. Query head h reads KV head `h // (heads // kv_heads)`."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # a query sees keys fewer than this many positions away
    soft_cap: float | None = None  # scaled scores become cap * tanh(score / cap)
    causal: bool = True
    slopes: tuple[float, ...] | None = None  # ALiBi: adds slope * (key position - query position) last


@dataclass(frozen=True)
class LayerCache:
    """One layer's pages. Each back end chooses the order of the values within a page's head."""

    keys: Tensor  # contiguous [pages, kv_heads, PAGE * head_size]
    values: Tensor
    scales: Tensor  # float32 [2], read for an FP8 cache only: real = stored * scale, for keys and for values


def to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    limit = torch.finfo(FP8).max
    return (x.float() / scale).clamp(-limit, limit).to(FP8)


def first_key(spec: AttentionSpec, position: int) -> int:
    """The first key that a query at `position` sees. Earlier pages may have been given away."""
    return max(position - spec.window + 1, 0) if spec.window else 0


def attend(
    q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, reach: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Attention and its log-sum-exp within one sequence.

    The queries are the last of the keys, and `reach` indexes those keys.
    """
    keys = torch.arange(len(k), device=q.device)
    queries = keys[len(k) - len(q) :]
    if not spec.causal:
        reach = queries + (spec.window - 1 if spec.window else len(k))
    elif reach is None:
        reach = queries
    k = k.float()
    v = v.float()
    out = q.new_empty(q.shape)  # a list of blocks would keep `malloc` from reusing the scores' room
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    for start in range(0, len(q), _QUERY_BLOCK):
        block = slice(start, start + _QUERY_BLOCK)
        grouped = q[block].float().unflatten(1, (spec.kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, k) * spec.scale
        distance = keys - queries[block, None]
        if spec.soft_cap:
            scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
        if spec.slopes:
            scores = scores + scores.new_tensor(spec.slopes).view(spec.kv_heads, -1, 1, 1) * distance
        unseen = keys > reach[block, None]
        if spec.window:
            unseen |= distance <= -spec.window
        scores = scores.masked_fill(unseen, -torch.inf)
        out[block] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2)
        lse[block] = scores.logsumexp(-1).flatten(0, 1).T
    return out, lse
