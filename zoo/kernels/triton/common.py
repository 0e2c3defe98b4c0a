"""What all the kernels share. Their indices are int64, for a tensor may have more than 2^31 elements."""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from zoo.core.batch import Sequences
from zoo.core.state import SlotRows

SMALLEST_DOT = 16  # on each side of `tl.dot`
FULL_GRID = 256  # programs that keep a large GPU busy


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run on the device of the first argument. Only the grid's first axis may exceed 65,535."""
    if all(grid):
        with torch.cuda.device_of(args[0]):
            # Left free, the compiler may fuse a product into a sum in one variant of a kernel and not in
            # another, and whether it is free by default depends on Triton's version and the environment.
            kernel[grid](*args, **options, enable_fp_fusion=False)


def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None, precise: bool) -> Tensor:
    """As `Matrix.product`, by cuBLAS."""
    if not precise or x.dtype == torch.float32:
        return F.linear(x, weight, bias)
    y = torch.mm(x, weight.T, out_dtype=torch.float32)
    return y if bias is None else y.add_(bias)


def dot_size(size: int, limit: int | None = None) -> int:
    """The side of a `tl.dot` tile that covers `size`, or else is `limit`."""
    return max(triton.next_power_of_2(min(size, limit or size)), SMALLEST_DOT)


def slot_arguments(sequences: Sequences, slots: SlotRows | None) -> tuple[Any, ...]:
    """A kernel's `starts, lengths, slots, slot_stride, slot_rows`."""
    if slots is None:
        return sequences.starts, sequences.lengths, None, 0, None
    return sequences.starts, sequences.lengths, slots.values, slots.values.stride(0), slots.seats


def indirect_stages(stages: int) -> int:
    """The `num_stages` that fetches as far ahead as `stages`, when the addresses are themselves loaded."""
    return 2 * stages - 1


def alignment(*tensors: Tensor) -> int:
    """The largest number of elements, up to 8, that divides all strides but the last."""
    return math.gcd(8, *(stride for x in tensors for stride in x.stride()[:-1]))


@triton.jit
def aligned(stride, ALIGN: tl.constexpr):
    """Tells the compiler of `alignment`. It sees only multiples of 16, or else loads values singly."""
    return stride // ALIGN * ALIGN


def as_if_new(x: Tensor) -> Tensor:
    """`[rows, width]` with the stride and alignment of a new tensor, copied if need be.

    Triton chooses by those how many values a thread loads at once, and so the order of a row's sum.
    """
    if x.stride(0) == x.shape[1] and x.storage_offset() * x.itemsize % 16 == 0:
        return x
    return x.new_empty(x.shape).copy_(x)


def with_heads(x: Tensor) -> Tensor:
    return x[:, None] if x.dim() == 2 else x


@triton.jit
def program(AXIS: tl.constexpr):
    return tl.program_id(AXIS).to(tl.int64)


@triton.jit
def indices(SIZE: tl.constexpr):
    return tl.arange(0, SIZE).to(tl.int64)


@triton.jit
def below_if(index, end, condition):
    """`(index < end) & condition`. The interpreter cannot broadcast a single condition."""
    return index < tl.where(condition, end, 0)


@triton.jit
def load_float(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def dot(a, b, total=None):
    """Triton would round float32 operands to TF32."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def tanh(x):
    """The interpreter has no libdevice. The series keeps small values precise, which a cap then magnifies."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(square < 0.03, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit
def soft_cap(x, cap):
    """`cap * tanh(x / cap)` and its derivative. A `cap` of None changes nothing."""
    slope = 1.0
    if cap is not None:
        squashed = tanh(x / cap)
        x = squashed * cap
        slope = 1 - squashed * squashed
    return x, slope
