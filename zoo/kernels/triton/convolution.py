"""Short causal convolutions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.core.batch import Sequences
from zoo.core.state import SlotRows
from zoo.kernels.triton.common import below_if, indices, launch, load_float, program, slot_arguments

_BLOCK = 1024
_TILE = {"ROWS": 32, "BLOCK": 128}


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    sequences: Sequences,
    slots: SlotRows | None = None,
    grad: Tensor | None = None,
) -> Tensor:
    """Given the result's `grad`, it gives the gradient before SiLU."""
    tokens, width = x.shape
    out = x.new_empty(x.shape)
    shared = x, x.stride(0), width, *slot_arguments(sequences, slots)
    sizes = {"LENGTH": weight.shape[1], "BLOCK": _BLOCK}
    blocks = triton.cdiv(width, _BLOCK)
    owners = (
        None if sequences.longest_query == 1 and tokens == len(sequences.lengths) else _owners(x, sequences)
    )
    launch(_convolve, (tokens, blocks), *shared, owners, weight.contiguous(), bias, grad, out, silu, **sizes)
    if slots is not None and weight.shape[1] > 1:
        launch(_keep_rows, (len(sequences.lengths), blocks), *shared, **sizes)
    return out


def convolve_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, sequences: Sequences
) -> tuple[Tensor, Tensor, Tensor]:
    if silu:
        grad = convolve(x, weight, bias, silu, sequences, grad=grad)
    tokens, width = x.shape
    length = weight.shape[1]
    grid = (triton.cdiv(tokens, _TILE["ROWS"]), triton.cdiv(width, _TILE["BLOCK"]))
    grad_x = x.new_empty(x.shape)
    partials = x.new_empty((grid[0], length, width), dtype=torch.float32)
    tensors = (
        x,
        x.stride(0),
        weight.contiguous(),
        grad,
        grad_x,
        partials,
        sequences.starts,
        _owners(x, sequences),
    )
    launch(_convolve_backward, grid, *tensors, tokens, width, LENGTH=length, **_TILE)
    return grad_x, partials.sum(0).T.contiguous(), grad.sum(0, dtype=torch.float32)


def _owners(x: Tensor, sequences: Sequences) -> Tensor:
    """Each token's sequence."""
    tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)
    return torch.searchsorted(sequences.starts[1:], tokens, right=True)


@triton.jit
def _convolve(
    x, x_stride, width, starts, lengths, slots, slot_stride, slot_rows, owners, weight, bias, grad, out,
    SILU: tl.constexpr, LENGTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = program(0)
    column = program(1) * BLOCK + indices(BLOCK)
    mask = column < width
    sequence = token
    if owners is not None:
        sequence = tl.load(owners + token)
    position = token - tl.load(starts + sequence)
    y = tl.zeros((BLOCK,), tl.float32)
    if bias is not None:
        y += load_float(bias + column, mask)
    for tap in tl.static_range(LENGTH):
        delay = LENGTH - 1 - tap
        value = load_float(
            x + (token - delay) * x_stride + column, below_if(column, width, position >= delay)
        )
        if slots is not None:
            kept = slots + tl.load(slot_rows + sequence) * slot_stride + (position + tap) * width + column
            slot_mask = below_if(column, width, tl.load(lengths + sequence) > 0)
            value += load_float(kept, slot_mask & below_if(column, width, position < delay))
        y += value * load_float(weight + column * LENGTH + tap, mask)
    if SILU:
        share = tl.sigmoid(y)
        if grad is None:
            y *= share
        else:
            y = load_float(grad + token * width + column, mask) * share * (1 + y * (1 - share))
    tl.store(out + token * width + column, y, mask)


@triton.jit
def _keep_rows(
    x,
    x_stride,
    width,
    starts,
    lengths,
    slots,
    slot_stride,
    slot_rows,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    sequence = program(0)
    column = program(1) * BLOCK + indices(BLOCK)
    mask = below_if(column, width, tl.load(lengths + sequence) > 0)
    start = tl.load(starts + sequence).to(tl.int64)
    stop = tl.load(starts + sequence + 1).to(tl.int64)
    slot = slots + tl.load(slot_rows + sequence) * slot_stride + column
    for row in tl.static_range(LENGTH - 1):
        token = stop - (LENGTH - 1) + row
        value = load_float(x + token * x_stride + column, below_if(column, width, token >= start))
        value += load_float(
            slot + (row + stop - start) * width, mask & below_if(column, width, token < start)
        )
        tl.debug_barrier()  # a later round overwrites what this one read
        tl.store(slot + row * width, value, mask)


@triton.jit
def _convolve_backward(
    x, x_stride, weight, grad, grad_x, partials, starts, owners, tokens, width,
    LENGTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = program(0) * ROWS + indices(ROWS)
    column = program(1) * BLOCK + indices(BLOCK)
    stop = tl.load(starts + tl.load(owners + token, token < tokens, other=0) + 1)[:, None]
    token = token[:, None]
    wanted = column < width
    mask = (token < tokens) & wanted[None, :]
    inputs = load_float(x + token * x_stride + column[None, :], mask)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tap in tl.static_range(LENGTH):
        reached = token + (LENGTH - 1 - tap)
        later = load_float(grad + reached * width + column[None, :], mask & (reached < stop))
        total += later * load_float(weight + column * LENGTH + tap, wanted)[None, :]
        tl.store(partials + (program(0) * LENGTH + tap) * width + column, tl.sum(later * inputs, 0), wanted)
    tl.store(grad_x + token * width + column[None, :], total, mask)
