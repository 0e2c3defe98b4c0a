"""Grouped products with each token's chosen experts. The host never learns the sizes of the groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.triton.common import dot, dot_size, indices, launch, program


def routed_product(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    count, outputs, inputs = weight.shape
    out = x.new_empty(*experts.shape, outputs)
    side = _side(x.dtype)
    rows = dot_size(triton.cdiv(experts.numel(), count), side)
    # No expert wastes as much as a whole tile, which bounds their number.
    grid = (experts.numel() // rows + min(count, experts.numel()), triton.cdiv(outputs, side))
    tensors = *_sources(x, experts), weight, *weight.stride(), out, *_groups(experts, count)
    tile = {"EXPERTS": triton.next_power_of_2(count), "ROWS": rows, "SIDE": side}
    launch(_product, grid, *tensors, count, outputs, inputs, **tile)
    return out


def routed_weight_gradient(grad: Tensor, x: Tensor, experts: Tensor, count: int) -> Tensor:
    outputs, inputs, side = grad.shape[-1], x.shape[-1], _side(x.dtype)
    out = x.new_empty(count, outputs, inputs)
    grid = (triton.cdiv(inputs, side), triton.cdiv(outputs, side), count)
    tensors = *_sources(x, experts), grad, out, *_groups(experts, count)
    launch(_weight_gradient, grid, *tensors, outputs, inputs, SIDE=side)
    return out


def _side(dtype: torch.dtype) -> int:
    return 32 if dtype == torch.float32 else 64


def _sources(x: Tensor, experts: Tensor) -> tuple[Tensor, int, int]:
    """The inputs as rows, their stride, and how many choices in turn share each."""
    rows = x.flatten(0, -2)
    return rows, rows.stride(0), experts.shape[1] if x.dim() == 2 else 1


def _groups(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The choices in the order of their experts, and where each expert's begin."""
    chosen, order = experts.flatten().sort(stable=True)
    return order, torch.searchsorted(chosen, torch.arange(count + 1, device=experts.device), out_int32=True)


@triton.jit
def _product(
    x, x_stride, sharing, weight, expert_stride, output_stride, input_stride, out, order, bounds,
    count, outputs, inputs, EXPERTS: tl.constexpr, ROWS: tl.constexpr, SIDE: tl.constexpr,
):  # fmt: skip
    each = tl.arange(0, EXPERTS)
    sizes = tl.load(bounds + each + 1, each < count, other=0) - tl.load(bounds + each, each < count, other=0)
    tiles = tl.cdiv(sizes, ROWS)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32), 0).to(tl.int64)
    if expert >= count:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0), 0)
    row = tl.load(bounds + expert) + tile * ROWS + indices(ROWS)
    live = row < tl.load(bounds + expert + 1)
    choice, live = tl.load(order + row, live, other=0)[:, None], live[:, None]
    output = program(1) * SIDE + indices(SIDE)[None, :]
    x_rows = x + choice // sharing * x_stride
    weight_columns = weight + expert * expert_stride + output * output_stride
    total = tl.zeros((ROWS, SIDE), tl.float32)
    for start in range(0, inputs, SIDE):
        inner = start + indices(SIDE)
        across, down = inner[None, :], inner[:, None]
        a = tl.load(x_rows + across, live & (across < inputs), other=0.0)
        b = tl.load(weight_columns + down * input_stride, (down < inputs) & (output < outputs), other=0.0)
        total += dot(a, b)
    tl.store(out + choice * outputs + output, total, live & (output < outputs))


@triton.jit
def _weight_gradient(x, x_stride, sharing, grad, out, order, bounds, outputs, inputs, SIDE: tl.constexpr):
    inner = program(0) * SIDE + indices(SIDE)[None, :]
    output, expert = program(1) * SIDE + indices(SIDE)[:, None], program(2)
    end = tl.load(bounds + expert + 1)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(tl.load(bounds + expert), end, SIDE):
        row = start + indices(SIDE)
        live = row < end
        choice = tl.load(order + row, live, other=0)
        g = tl.load(grad + choice[None, :] * outputs + output, live[None, :] & (output < outputs), other=0.0)
        rows = x + choice[:, None] // sharing * x_stride
        total += dot(g, tl.load(rows + inner, live[:, None] & (inner < inputs), other=0.0))
    tl.store(out + (expert * outputs + output) * inputs + inner, total, (output < outputs) & (inner < inputs))
