"""The gradients of packed attention: torch's flash kernel where it applies, else blocks of queries."""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.attention import AttentionSpec, Sequences, first_key

_QUERY_BLOCK = 128

_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_total: Tensor,
    spec: AttentionSpec,
    sequences: Sequences,
    grad_lse: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q = q.new_empty(q.shape)
    grad_k, grad_v = k.new_zeros((2, *k.shape), dtype=torch.float32)
    for span, reach in _spans(q, spec, sequences):
        if reach is None:
            inputs = _batched(span, grad, q, k, v, out, log_total)
            if grad_lse is not None:
                inputs = _with_lse_column(inputs, *_batched(span, grad_lse))
            results = _unbatched(_flash_backward(*inputs, 0.0, spec.causal, scale=spec.scale))
            grad_q[span], grad_k[span], grad_v[span] = (x[..., : spec.head_size] for x in results)
            continue
        for queries, keys, bias in _blocks(span, reach, spec):
            block_q = _grouped(q[queries], spec)
            block_grad = _grouped(grad[queries], spec)
            block_k = _grouped(k[keys], spec)
            block_v = _grouped(v[keys], spec)
            scores = _scores(block_q, block_k, spec)
            slope = (1 - (scores / spec.soft_cap).square_()) * spec.scale if spec.soft_cap else spec.scale
            scores.view(spec.heads, *bias.shape[1:]).add_(bias)
            weights = scores.softmax(-1)
            grad_scores = (block_grad @ block_v.mT).mul_(weights)
            baseline = grad_scores.sum(-1, keepdim=True)
            if grad_lse is not None:
                baseline -= _grouped(grad_lse[queries, :, None], spec)
            grad_scores.addcmul_(weights, baseline, value=-1).mul_(slope)
            grad_q[queries] = _ungrouped(grad_scores @ block_k, spec.heads)
            grad_k[keys] += _ungrouped(grad_scores.mT @ block_q, spec.kv_heads)
            grad_v[keys] += _ungrouped(weights.mT @ block_grad, spec.kv_heads)
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype)


def _with_lse_column(inputs: list[Tensor], grad_lse: Tensor) -> list[Tensor]:
    """The flash kernel's inputs with one more column, which takes `grad_lse` off each row's `grad . out`."""
    grad, q, k, v, out, log_total = inputs
    grad = torch.cat([grad, grad_lse[..., None]], -1)
    out = F.pad(out, (0, 1), value=-1)
    return [grad, *(F.pad(x, (0, 1)) for x in (q, k, v)), out, log_total]


def _spans(q: Tensor, spec: AttentionSpec, sequences: Sequences) -> Iterator[tuple[slice, Tensor | None]]:
    """Each sequence's tokens, with the last key that each sees, or None if the flash kernel can do it."""
    simple = q.is_cpu and not spec.soft_cap and not spec.slopes
    for start, end in pairwise(sequences.starts.tolist()):
        length = end - start
        window = spec.window or length
        if not length:
            continue
        reach = torch.arange(length, device=q.device)
        flash = simple and length <= window
        if not spec.causal:
            reach += window - 1
        elif sequences.reach is not None:
            flash = flash and bool((sequences.reach[start:end] == reach).all())
            reach = sequences.reach[start:end]
        yield slice(start, end), None if flash else reach


def _blocks(span: slice, reach: Tensor, spec: AttentionSpec) -> Iterator[tuple[slice, slice, Tensor]]:
    """Queries, the keys that they see, and the `[heads or 1, queries, keys]` to add to their scores."""
    positions = torch.arange(len(reach), device=reach.device)
    for start in range(0, len(reach), _QUERY_BLOCK):
        end = min(start + _QUERY_BLOCK, len(reach))
        low = first_key(spec, start)
        high = min(int(reach[start:end].max()) + 1, len(reach))
        distance = positions[low:high] - positions[start:end, None]
        unseen = positions[low:high] > reach[start:end, None]
        if spec.window:
            unseen |= distance <= -spec.window
        slopes = torch.tensor(spec.slopes or (0,), dtype=torch.float32, device=reach.device)
        bias = (slopes[:, None, None] * distance).masked_fill_(unseen, -torch.inf)
        yield slice(span.start + start, span.start + end), slice(span.start + low, span.start + high), bias


def _scores(q: Tensor, k: Tensor, spec: AttentionSpec) -> Tensor:
    scores = (q * spec.scale) @ k.mT
    return scores.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap) if spec.soft_cap else scores


def _grouped(x: Tensor, spec: AttentionSpec) -> Tensor:
    """`[tokens, heads, size]` as float32 `[kv_heads, heads of a group * tokens, size]`."""
    return x.transpose(0, 1).reshape(spec.kv_heads, -1, x.shape[-1]).float()


def _ungrouped(x: Tensor, heads: int) -> Tensor:
    return x.view(heads, -1, x.shape[-1]).transpose(0, 1)


def _batched(span: slice, *tensors: Tensor) -> list[Tensor]:
    """In float32, because the flash kernel's 16-bit backward pass is slower as well as coarser."""
    return [x[None, span].float().transpose(1, 2) for x in tensors]


def _unbatched(tensors: tuple[Tensor, ...]) -> list[Tensor]:
    return [x[0].transpose(0, 1) for x in tensors]
