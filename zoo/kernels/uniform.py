"""The sampler's noise in plain torch, which the C and Triton kernels match bit for bit.

The generator is Philox4x32-7 (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3"). It has no
state: it scrambles a counter of four 32-bit words under a key of two. A row's key is its seed, low word
first, and the counter `(n, 0, 0, 0)` gives columns `4n` to `4n + 3`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

ROUNDS = 7  # the usual 10 add a margin that sampling does not need, and take 40% longer on a CPU
WORDS = 4  # that one counter gives

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW_WORD = 0xFFFFFFFF
# Rows are made a few at a time. That keeps the int64 temporaries in a CPU's cache, and small on a GPU.
_CPU_COLUMNS_AT_ONCE = 2**17
_GPU_COLUMNS_AT_ONCE = 2**23


def uniform(seeds: Tensor, width: int) -> Tensor:
    """See `Kernels.uniform`."""
    counters = torch.arange((width + WORDS - 1) // WORDS, device=seeds.device)
    zero = counters.new_zeros(())
    noise = seeds.new_empty((len(seeds), width), dtype=torch.float32)
    columns_at_once = _CPU_COLUMNS_AT_ONCE if seeds.is_cpu else _GPU_COLUMNS_AT_ONCE
    rows_at_once = 1 + columns_at_once // max(width, 1)
    for first_row in range(0, len(seeds), rows_at_once):
        rows = slice(first_row, first_row + rows_at_once)
        words = philox((counters, zero, zero, zero), seeds[rows, None])
        bits = torch.stack([word.int() for word in words], -1).flatten(1)
        noise[rows] = to_uniform(bits[:, :width])
    return noise


def philox(counter: Sequence[Tensor], seed: Tensor) -> Sequence[Tensor]:
    """The four words that a counter gives. Every tensor is int64, and a word is the low half of a value."""
    words = counter
    for step in range(ROUNDS):
        low_key = seed + step * _KEY_STEPS[0]
        high_key = (seed >> 32) + step * _KEY_STEPS[1]
        # A product may wrap around to a negative int64, which leaves its 64 bits right.
        first = (words[0] & _LOW_WORD).mul_(_MULTIPLIERS[0])
        second = (words[2] & _LOW_WORD).mul_(_MULTIPLIERS[1])
        words = ((second >> 32) ^ words[1] ^ low_key, second, (first >> 32) ^ words[3] ^ high_key, first)
    return words


def to_uniform(bits: Tensor) -> Tensor:
    """An odd multiple of 2^-24 from the top 23 bits of each int32: exact in float32, and never 0 or 1."""
    odd = (bits >> 8).bitwise_and_(0xFFFFFF).bitwise_or_(1)
    return odd.float().mul_(2**-24)
