"""Balances a small matrix for each token, in one launch where torch would need four for every round."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.triton.common import indices, launch, program


def sinkhorn(logits: Tensor, eps: float, iterations: int) -> Tensor:
    logits = logits.contiguous()
    size = logits.shape[1]
    out = torch.empty_like(logits)
    sizes = {"SIZE": size, "WIDE": triton.next_power_of_2(size)}
    launch(_balance, (len(logits),), logits, out, float(eps), iterations, **sizes, num_warps=1)
    return out


@triton.jit(do_not_specialize=["iterations"])
def _balance(logits, out, eps, iterations, SIZE: tl.constexpr, WIDE: tl.constexpr):
    row = indices(WIDE)[:, None]
    column = indices(WIDE)[None, :]
    at = (program(0) * SIZE + row) * SIZE + column
    inside = (row < SIZE) & (column < SIZE)
    x = tl.where(column < SIZE, tl.load(logits + at, inside, other=0.0), float("-inf"))
    x = tl.exp(x - tl.max(x, 1)[:, None])
    x = tl.where(inside, x / tl.sum(x, 1)[:, None] + eps, 0.0)
    x = tl.where(inside, x / (tl.sum(x, 0)[None, :] + eps), 0.0)
    for _ in range(1, iterations):
        x = tl.where(inside, x / (tl.sum(x, 1)[:, None] + eps), 0.0)
        x = tl.where(inside, x / (tl.sum(x, 0)[None, :] + eps), 0.0)
    tl.store(out + at, x, inside)
