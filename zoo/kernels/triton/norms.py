"""RMSNorm and LayerNorm. A program takes some tokens of one head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.triton.common import FULL_GRID, indices, launch, load_float, program, with_heads


def norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, offset: float, center: bool
) -> Tensor:
    out = x.new_empty(x.shape)
    x = with_heads(x)
    tile = _tile(x.shape[-1])
    grid = (triton.cdiv(len(x), tile["ROWS"]), x.shape[1])
    parameters = *_by_head(weight), *_by_head(bias), float(eps), float(offset)
    launch(_norm, grid, x, *x.stride()[:2], out, *x.shape, *parameters, CENTER=center, **tile)
    return out


def add_and_norm(
    x: Tensor, y: Tensor, scale: float, weight: Tensor | None, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    out = x.new_empty(x.shape)
    tile = _tile(x.shape[1])
    inputs = x, x.stride(0), y, y.stride(0), float(scale), _by_head(weight)[0], float(eps), float(offset)
    launch(_add_and_norm, (triton.cdiv(len(x), tile["ROWS"]),), *inputs, total, out, *x.shape, **tile)
    return total, out


def norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, offset: float, center: bool
) -> tuple[Tensor, Tensor]:
    shape = x.shape
    x = with_heads(x)
    tile = _tile(x.shape[-1])
    grid = (min(triton.cdiv(len(x), tile["ROWS"]), triton.cdiv(2 * FULL_GRID, x.shape[1])), x.shape[1])
    grad_x = x.new_empty(shape)
    partials = x.new_empty((grid[0], *shape[1:]), dtype=torch.float32)
    tensors = x, *x.stride()[:2], grad, grad_x, partials, *x.shape, *_by_head(weight)
    launch(_norm_backward, grid, *tensors, float(eps), float(offset), CENTER=center, **tile)
    return grad_x, partials.sum(0)


def _tile(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"ROWS": max(1024 // block, 1), "BLOCK": block, "num_warps": min(max(block // 512, 4), 16)}


def _by_head(parameter: Tensor | None) -> tuple[Tensor | None, int]:
    """A weight or bias, and its stride from head to head."""
    if parameter is None:
        return None, 0
    return parameter.contiguous(), parameter.shape[-1] if parameter.dim() == 2 else 0


@triton.jit
def _normalized(x, mask, width, eps, CENTER: tl.constexpr):
    if CENTER:
        x = tl.where(mask, x - tl.sum(x, 1)[:, None] / width, 0.0)
    factor = tl.rsqrt(tl.sum(x * x, 1)[:, None] / width + eps)
    return tl.where(mask, x * factor, 0.0), factor


@triton.jit(do_not_specialize=["tokens"])
def _norm(
    x, token_stride, head_stride, out, tokens, heads, width,
    weight, weight_stride, bias, bias_stride, eps, offset,
    CENTER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = program(0) * ROWS + indices(ROWS)[:, None]
    head = program(1)
    column = indices(BLOCK)[None, :]
    mask = (token < tokens) & (column < width)
    source = x + token * token_stride + head * head_stride + column
    y, _ = _normalized(load_float(source, mask), mask, width, eps, CENTER)
    if weight is not None:
        y *= load_float(weight + head * weight_stride + column, column < width) + offset
    if bias is not None:
        y += load_float(bias + head * bias_stride + column, column < width)
    tl.store(out + (token * heads + head) * width + column, y, mask)


@triton.jit(do_not_specialize=["tokens"])
def _add_and_norm(
    x, x_stride, y, y_stride, scale, weight, eps, offset, totals, out, tokens, width,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = program(0) * ROWS + indices(ROWS)[:, None]
    column = indices(BLOCK)[None, :]
    mask = (token < tokens) & (column < width)
    term = load_float(y + token * y_stride + column, mask)
    total = (load_float(x + token * x_stride + column, mask) + scale * term).to(totals.dtype.element_ty)
    tl.store(totals + token * width + column, total, mask)
    normed, _ = _normalized(total.to(tl.float32), mask, width, eps, False)  # of the rounded sum, as unfused
    if weight is not None:
        normed *= load_float(weight + column, column < width) + offset
    tl.store(out + token * width + column, normed, mask)


@triton.jit(do_not_specialize=["tokens"])
def _norm_backward(
    x, token_stride, head_stride, grad, grad_x, partials, tokens, heads, width,
    weight, weight_stride, eps, offset,
    CENTER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head = program(1)
    column = indices(BLOCK)[None, :]
    grad_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        token = start + indices(ROWS)[:, None]
        mask = (token < tokens) & (column < width)
        source = x + token * token_stride + head * head_stride + column
        normed, factor = _normalized(load_float(source, mask), mask, width, eps, CENTER)
        at = (token * heads + head) * width + column
        g = load_float(grad + at, mask)
        grad_weight += g * normed
        if weight is not None:
            g *= load_float(weight + head * weight_stride + column, column < width) + offset
        along = tl.sum(g * normed, 1)[:, None] / width
        if CENTER:
            g -= tl.sum(g, 1)[:, None] / width
        tl.store(grad_x + at, (g - normed * along) * factor, mask)
    target = partials + (program(0) * heads + head) * width + column
    tl.store(target, tl.sum(grad_weight, 0)[None, :], column < width)
