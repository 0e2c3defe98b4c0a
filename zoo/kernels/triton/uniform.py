"""Rows of uniform noise from the Philox generator. zoo/kernels/uniform.py defines every bit of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.triton.common import launch, program
from zoo.kernels.uniform import ROUNDS

_BLOCK = 1024


def uniform(seeds: Tensor, width: int) -> Tensor:
    out = seeds.new_empty((len(seeds), width), dtype=torch.float32)
    grid = (len(seeds), triton.cdiv(width, _BLOCK))
    launch(_uniform, grid, seeds.contiguous(), out, width, BLOCK=_BLOCK, ROUNDS=ROUNDS)
    return out


@triton.jit
def _uniform(seeds, out, width, BLOCK: tl.constexpr, ROUNDS: tl.constexpr):
    row = program(0)
    counters = tl.program_id(1) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    word0, word1, word2, word3 = tl.randint4x(tl.load(seeds + row), counters, ROUNDS)
    bits = tl.interleave(tl.interleave(word0, word2), tl.interleave(word1, word3))
    odd = (bits.to(tl.uint32) >> 8) | 1
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + row * width + columns, odd.to(tl.float32) * 2.0**-24, columns < width)
