"""Grouped products with each token's chosen experts, and the weighted sum of their results."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.triton import grouped
from zoo.kernels.triton.common import (
    aligned,
    alignment,
    dot,
    indices,
    indirect_stages,
    launch,
    load_float,
    program,
)
from zoo.kernels.triton.hardware import on_hopper
from zoo.kernels.triton.routing import (
    by_expert,
    find_tile,
    input_rows,
    most_tiles,
    tile_and_columns,
    tile_choices,
)

_BLOCK = 1024
_EXACT_ROWS = 64


def routed_product(x: Tensor, weight: Tensor, experts: Tensor, exact: bool = False) -> Tensor:
    weight = weight.to(x.dtype)  # master weights come in float32
    if not exact and grouped.fits_product(x, weight, experts):
        return grouped.product(x, weight, experts)
    count, outputs, inputs = weight.shape
    out = x.new_empty(*experts.shape, outputs)
    tile = _tile(x, _EXACT_ROWS if exact else experts.numel() / max(count, 1))
    grid = (most_tiles(experts, count, tile["ROWS"]) * triton.cdiv(outputs, tile["SIDE"]),)
    tensors = *input_rows(x, experts), weight, *weight.stride(), out, *by_expert(experts, count)
    launch(
        _product, grid, *tensors, count, outputs, inputs, EXPERTS=triton.next_power_of_2(count + 1), **tile
    )
    return out


def exact_product(x: Tensor, weight: Tensor, bias: Tensor | None, precise: bool) -> Tensor:
    """As `Matrix.product`, with the tile and so the bits of an exact `routed_product`."""
    outputs, inputs = weight.shape
    tile = _tile(x, _EXACT_ROWS)
    out = x.new_empty(len(x), outputs, dtype=torch.float32 if precise else x.dtype)
    grid = (triton.cdiv(len(x), tile["ROWS"]) * triton.cdiv(outputs, tile["SIDE"]),)
    launch(
        _plain_product, grid, x, x.stride(0), weight, *weight.stride(), bias, out, *out.shape, inputs, **tile
    )
    return out


def routed_weight_gradient(grad: Tensor, x: Tensor, experts: Tensor, count: int) -> Tensor:
    outputs = grad.shape[-1]
    inputs = x.shape[-1]
    if grouped.fits(x, experts, count, outputs):
        return grouped.weight_gradient(grad, x, experts, count)
    out = x.new_empty(count, outputs, inputs)
    side = 32 if x.dtype == torch.float32 else 128
    grid = (triton.cdiv(inputs, side), triton.cdiv(outputs, side), count)
    tensors = *input_rows(x, experts), grad, out, *by_expert(experts, count)
    tile = {"SIDE": side, "DEPTH": 32, "num_warps": 8, "num_stages": indirect_stages(3)}
    launch(_weight_gradient, grid, *tensors, outputs, inputs, **tile)
    return out


def add_expert_biases(x: Tensor, biases: Tensor, experts: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    width = x.shape[-1]
    tensors = x.contiguous(), biases.contiguous(), experts.contiguous(), out
    launch(_add_biases, (experts.numel(), triton.cdiv(width, _BLOCK)), *tensors, width, BLOCK=_BLOCK)
    return out


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    tokens, chosen, width = outputs.shape
    out = outputs.new_empty(tokens, width)
    grid = (tokens, triton.cdiv(width, _BLOCK))
    tensors = outputs, *outputs.stride()[:2], weights.contiguous(), out
    launch(_combine, grid, *tensors, width, CHOSEN=chosen, ALIGN=alignment(outputs), BLOCK=_BLOCK)
    return out


def combine_backward(grad: Tensor, outputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    tokens, chosen, width = outputs.shape
    grads = outputs.new_empty(outputs.shape), weights.new_empty(weights.shape)
    tensors = grad, outputs.contiguous(), weights.contiguous(), *grads
    launch(_combine_backward, (tokens * chosen,), *tensors, width, CHOSEN=chosen, BLOCK=_BLOCK)
    return grads


def _tile(x: Tensor, mean_rows: float) -> dict[str, Any]:
    """Few rows wait for the weights, and take long steps in many programs. Many rows take large tiles."""
    if x.dtype == torch.float32:
        sizes = 32, 32, 32, 4, 2
    elif mean_rows <= 8:
        sizes = 16, 64, 128, 4, 4
    elif mean_rows <= 64:
        sizes = 64, 128, 64, 4, 3
    else:
        sizes = 128, 256 if on_hopper(x) else 128, 64, 8, 3
    return dict(zip(("ROWS", "SIDE", "DEPTH", "num_warps", "num_stages"), sizes, strict=True))


@triton.jit(do_not_specialize=["sharing", "count"])
def _product(
    x, x_stride, sharing, weight, expert_stride, output_stride, input_stride, out, order, bounds, count,
    outputs, inputs, EXPERTS: tl.constexpr, ROWS: tl.constexpr, SIDE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    index, output = tile_and_columns(outputs, SIDE)
    expert, tile = find_tile(index, bounds, count, EXPERTS, ROWS)
    if expert > count:
        return
    choice, live = tile_choices(order, bounds, expert, tile, ROWS)
    choice = choice[:, None]
    live = live[:, None]
    output = output[None, :]
    columns = weight + expert * expert_stride + output * output_stride
    depth = tl.where(expert < count, inputs, 0)
    total = _sums(
        x + choice // sharing * x_stride, live, columns, output < outputs, input_stride, inputs, depth, DEPTH
    )
    tl.store(out + choice * outputs + output, total, live & (output < outputs))


@triton.jit(do_not_specialize=["rows"])
def _plain_product(
    x, x_stride, weight, output_stride, input_stride, bias, out, rows, outputs, inputs,
    ROWS: tl.constexpr, SIDE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    index, output = tile_and_columns(outputs, SIDE)
    row = index * ROWS + indices(ROWS)[:, None]
    output = output[None, :]
    columns = weight + output * output_stride
    total = _sums(
        x + row * x_stride, row < rows, columns, output < outputs, input_stride, inputs, inputs, DEPTH
    )
    if bias is not None:
        total += load_float(bias + output, output < outputs)
    tl.store(out + row * outputs + output, total, (row < rows) & (output < outputs))


@triton.jit
def _sums(rows, live, columns, column_mask, input_stride, inputs, depth, DEPTH: tl.constexpr):
    """A tile's products over the first `depth` inputs, which are all or none."""
    across = indices(DEPTH)[None, :]
    down = indices(DEPTH)[:, None]
    a_at = rows + across
    b_at = columns + down * input_stride
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    for start in range(0, depth, DEPTH):
        a = tl.load(a_at, live & (across < inputs - start), other=0.0)
        b = tl.load(b_at, (down < inputs - start) & column_mask, other=0.0)
        total = dot(a, b, total)
        a_at += DEPTH
        b_at += DEPTH * input_stride
    return total


@triton.jit(do_not_specialize=["sharing"])
def _weight_gradient(
    x, x_stride, sharing, grad, out, order, bounds, outputs, inputs, SIDE: tl.constexpr, DEPTH: tl.constexpr
):
    inner = program(0) * SIDE + indices(SIDE)[None, :]
    output = program(1) * SIDE + indices(SIDE)[:, None]
    expert = program(2)
    end = tl.load(bounds + expert + 1)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(tl.load(bounds + expert), end, DEPTH):
        row = start + indices(DEPTH)
        live = row < end
        choice = tl.load(order + row, live, other=0)
        g = tl.load(grad + choice[None, :] * outputs + output, live[None, :] & (output < outputs), other=0.0)
        rows = x + (choice.to(tl.int32) // sharing).to(tl.int64)[:, None] * x_stride
        total = dot(g, tl.load(rows + inner, live[:, None] & (inner < inputs), other=0.0), total)
    tl.store(out + (expert * outputs + output) * inputs + inner, total, (output < outputs) & (inner < inputs))


@triton.jit
def _add_biases(x, biases, experts, out, width, BLOCK: tl.constexpr):
    choice = program(0)
    column = program(1) * BLOCK + indices(BLOCK)
    expert = tl.load(experts + choice)
    at = choice * width + column
    mask = column < width
    bias = load_float(biases + expert * width + column, column < tl.where(expert < 0, 0, width))
    tl.store(out + at, load_float(x + at, mask) + bias, mask)


@triton.jit
def _combine(
    outputs, token_stride, choice_stride, weights, out, width,
    CHOSEN: tl.constexpr, ALIGN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = program(0)
    column = program(1) * BLOCK + indices(BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOSEN):
        row = outputs + token * aligned(token_stride, ALIGN) + choice * aligned(choice_stride, ALIGN)
        total += load_float(row + column, column < width) * tl.load(weights + token * CHOSEN + choice)
    tl.store(out + token * width + column, total, column < width)


@triton.jit
def _combine_backward(
    grad, outputs, weights, grad_outputs, grad_weights, width, CHOSEN: tl.constexpr, BLOCK: tl.constexpr
):
    choice = program(0)
    weight = tl.load(weights + choice)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        column = start + indices(BLOCK)
        g = load_float(grad + choice // CHOSEN * width + column, column < width)
        total += g * load_float(outputs + choice * width + column, column < width)
        tl.store(grad_outputs + choice * width + column, g * weight, column < width)
    tl.store(grad_weights + choice, tl.sum(total, 0))
