"""torch's grouped products, where they fit. They take rows in the order of their experts."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.triton.common import indices, launch, program
from zoo.kernels.triton.hardware import on_hopper
from zoo.kernels.triton.routing import by_expert, input_rows

_MOST_EXPERTS = 1023
_FEWEST_ROWS = 64  # for an expert, on average
_SMALLEST_SIDE = 1024  # below it, sorting a row and its result costs 40% or more of the product's time
_BLOCK = 1024


def fits(x: Tensor, experts: Tensor, count: int, outputs: int) -> bool:
    """In other types, or on earlier GPUs, torch reads the groups' sizes on the host and loops over them.

    On later GPUs it has been reported to leave the gradient of an expert without rows unwritten.
    """
    return (
        on_hopper(x)
        and x.dtype == torch.bfloat16
        and 0 < count <= _MOST_EXPERTS
        and experts.numel() >= _FEWEST_ROWS * count
        and all(side > 0 and side % 8 == 0 for side in (outputs, x.shape[-1]))
    )


def fits_product(x: Tensor, weight: Tensor, experts: Tensor) -> bool:
    count, outputs, inputs = weight.shape
    return (
        fits(x, experts, count, outputs)
        and outputs * inputs >= _SMALLEST_SIDE * (outputs + inputs)
        and (weight.is_contiguous() or weight.mT.is_contiguous())
        and weight.storage_offset() % 8 == 0
    )


def product(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    count, outputs, _ = weight.shape
    order, bounds = by_expert(experts, count)
    results = F.grouped_mm(_sorted_rows(x, experts, order), weight.mT, offs=bounds[1:-1])
    out = x.new_empty(*experts.shape, outputs)
    grid = (len(order), triton.cdiv(outputs, _BLOCK))
    launch(_unsort, grid, results, order, bounds[count:], out, outputs, BLOCK=_BLOCK)
    return out


def weight_gradient(grad: Tensor, x: Tensor, experts: Tensor, count: int) -> Tensor:
    """With the left side transposed and the right side not, groups may have any number of rows."""
    order, bounds = by_expert(experts, count)
    left, right = (_sorted_rows(side, experts, order) for side in (grad, x))
    return F.grouped_mm(left.T, right, offs=bounds[1:-1])


def _sorted_rows(x: Tensor, experts: Tensor, order: Tensor) -> Tensor:
    rows, _, sharing = input_rows(x, experts)
    return rows.index_select(0, order if sharing == 1 else order // sharing)


@triton.jit(do_not_specialize=["written"])
def _unsort(results, order, written, out, width, BLOCK: tl.constexpr):
    """torch writes no results past the last group."""
    row = program(0)
    column = program(1) * BLOCK + indices(BLOCK)
    values = tl.load(
        results + row * width + column, column < tl.where(row < tl.load(written), width, 0), other=0.0
    )
    tl.store(out + tl.load(order + row) * width + column, values, column < width)
