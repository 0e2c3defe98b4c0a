"""The softmax statistics of rows of logits, and their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.triton.common import indices, launch, load_float, program, soft_cap

_BLOCK = 4096


def logit_statistics(raw: Tensor, targets: Tensor, scale: float, cap: float | None, entropy: bool) -> Tensor:
    tokens, width = raw.shape
    out = raw.new_empty((4, tokens), dtype=torch.float32)
    inputs = raw, raw.stride(0), width, targets, scale, cap
    launch(_statistics, (tokens,), *inputs, *out, ENTROPY=entropy, BLOCK=_BLOCK, num_warps=8)
    return out


def logit_gradient(
    raw: Tensor,
    targets: Tensor,
    scale: float,
    cap: float | None,
    softmax: Tensor,
    grad_logprob: Tensor,
    grad_entropy: Tensor | None,
    out: Tensor,
) -> None:
    tokens, width = raw.shape
    inputs = raw, raw.stride(0), width, targets, scale, cap
    grads = grad_logprob.contiguous(), None if grad_entropy is None else grad_entropy.contiguous()
    grid = (tokens, triton.cdiv(width, _BLOCK))
    launch(_gradient, grid, *inputs, *softmax, *grads, out, BLOCK=_BLOCK, num_warps=8)


@triton.jit(do_not_specialize=["targets", "tops", "picks", "totals", "moments"])
def _statistics(
    raw, stride, width, targets, scale, cap, tops, picks, totals, moments,
    ENTROPY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = program(0)
    row = raw + token * stride
    top = tl.full((), -1e30, tl.float32)  # finite, so that a block of -inf makes no NaN
    total = tl.full((), 0, tl.float32)
    moment = tl.full((), 0, tl.float32)
    for start in range(0, width, BLOCK):
        column = start + indices(BLOCK)
        logits, _slope = soft_cap(load_float(row + column, column < width) * scale, cap)
        logits = tl.where(column < width, logits, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits, 0))
        decay, weights = tl.exp(top - new_top), tl.exp(logits - new_top)
        if ENTROPY:
            moment = (moment + (top - new_top) * total) * decay
            moment += tl.sum(weights * tl.maximum(logits - new_top, -1e30), 0)
        total = total * decay + tl.sum(weights, 0)
        top = new_top
    target = tl.load(targets + token)
    here = (target >= 0) & (target < width)
    picked, _ = soft_cap(load_float(row + target, here) * scale, cap)
    tl.store(tops + token, top)
    tl.store(picks + token, tl.where(here, tl.where(picked > top, top, picked), float("-inf")))
    tl.store(totals + token, total)
    tl.store(moments + token, moment)


@triton.jit(do_not_specialize=["targets", "tops", "log_totals", "entropies", "grad_logprob"])
def _gradient(
    raw, stride, width, targets, scale, cap, tops, log_totals, entropies, grad_logprob, grad_entropy, out,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token, column = program(0), program(1) * BLOCK + indices(BLOCK)
    mask = column < width
    logits, slope = soft_cap(load_float(raw + token * stride + column, mask) * scale, cap)
    logprobs = tl.where(mask, logits - tl.load(tops + token), 0.0) - tl.load(log_totals + token)
    weights = tl.exp(logprobs)
    grad = (tl.where(column == tl.load(targets + token), 1.0, 0.0) - weights) * tl.load(grad_logprob + token)
    if grad_entropy is not None:
        surprise = tl.maximum(logprobs, -1e30) + tl.load(entropies + token)
        grad -= weights * surprise * tl.load(grad_entropy + token)
    tl.store(out + token * width + column, grad * slope * scale, mask)
