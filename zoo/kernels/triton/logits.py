"""The softmax of rows of logits, and their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.softmax import Softmax
from zoo.kernels.triton.common import indices, launch, load_float, program, soft_cap

_BLOCK = 4096


def softmax(logits: Tensor, temperatures: Tensor | None, entropy: bool) -> Softmax:
    rows, width = logits.shape
    top, log_total, *entropies = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2 + entropy))
    results = logits.new_empty(rows, dtype=torch.int64), top, log_total, entropies[0] if entropy else None
    divisors = None if temperatures is None else temperatures.contiguous()
    launch(_softmax, (rows,), logits, logits.stride(0), width, divisors, *results, BLOCK=_BLOCK, num_warps=8)
    return Softmax(*results, temperatures)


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


@triton.jit(do_not_specialize=["temperatures"])
def _softmax(logits, stride, width, temperatures, ids, tops, log_totals, entropies, BLOCK: tl.constexpr):
    token = program(0)
    gain = 1.0
    if temperatures is not None:
        gain = 1 / tl.load(temperatures + token)
    top = tl.full((), -1e30, tl.float32)  # finite, so that a block of -inf makes no NaN
    best = tl.full((), 0, tl.int32)
    total = tl.full((), 0, tl.float32)
    moment = tl.full((), 0, tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(logits + token * stride + column, column < width, other=float("-inf")).to(tl.float32)
        largest = tl.max(x, 0)
        if largest > top:
            best = tl.min(tl.where(x == largest, column, width - 1), 0)
            shift = tl.maximum((top - largest) * gain, -1e30)
            moment = (moment + shift * total) * tl.exp(shift)
            total = total * tl.exp(shift)
            top = largest
        shifted = (x - top) * gain
        weights = tl.exp(shifted)
        total += tl.sum(weights, 0)
        if entropies is not None:
            moment += tl.sum(weights * tl.maximum(shifted, -1e30), 0)
    tl.store(ids + token, best)
    tl.store(tops + token, top)
    tl.store(log_totals + token, tl.log(total))
    if entropies is not None:
        tl.store(entropies + token, tl.log(total) - moment / total)


@triton.jit(do_not_specialize=["targets", "tops", "log_totals", "entropies", "grad_logprob"])
def _gradient(
    raw, stride, width, targets, scale, cap, tops, log_totals, entropies, grad_logprob, grad_entropy, out,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token = program(0)
    column = program(1) * BLOCK + indices(BLOCK)
    mask = column < width
    logits, slope = soft_cap(load_float(raw + token * stride + column, mask) * scale, cap)
    logprobs = tl.where(mask, logits - tl.load(tops + token), 0.0) - tl.load(log_totals + token)
    weights = tl.exp(logprobs)
    grad = (tl.where(column == tl.load(targets + token), 1.0, 0.0) - weights) * tl.load(grad_logprob + token)
    if grad_entropy is not None:
        surprise = tl.maximum(logprobs, -1e30) + tl.load(entropies + token)
        grad -= weights * surprise * tl.load(grad_entropy + token)
    tl.store(out + token * width + column, grad * slope * scale, mask)
