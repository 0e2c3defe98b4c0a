"""Rotary and gated activations."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.triton.common import indices, launch, load_float, program

_BLOCK = 1024


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    tokens, heads, width = x.shape
    out = x.new_empty(x.shape)
    block = triton.next_power_of_2(width)
    rows = min(max(_BLOCK // block, 1), triton.next_power_of_2(heads))
    sizes = {"WIDTH": width, "PAIRS": cos.shape[-1], "ROWS": rows, "BLOCK": block}
    grid = (tokens, triton.cdiv(heads, rows))
    launch(_rotate, grid, x, *x.stride()[:2], cos, sin, out, heads, INTERLEAVED=interleaved, **sizes)
    return out


def gated(gate: Tensor, up: Tensor, name: str) -> Tensor:
    tokens, width = gate.shape
    out = gate.new_empty(gate.shape)
    grid = (tokens, triton.cdiv(width, _BLOCK))
    launch(_gated, grid, gate, gate.stride(0), up, up.stride(0), out, width, NAME=name, BLOCK=_BLOCK)
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, name: str) -> Tensor:
    tokens, width = gate.shape
    out = gate.new_empty(tokens, 2 * width)
    grid = (tokens, triton.cdiv(width, _BLOCK))
    tensors = gate, gate.stride(0), up, up.stride(0), grad, out
    launch(_gated_backward, grid, *tensors, width, NAME=name, BLOCK=_BLOCK)
    return out


@triton.jit
def _rotate(
    x, token_stride, head_stride, cos, sin, out, heads, INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, head = program(0), program(1) * ROWS + indices(ROWS)[:, None]
    column = indices(BLOCK)[None, :]
    if INTERLEAVED:
        pair, leads = column // 2, column % 2 == 0
        partner = tl.where(leads, column + 1, column - 1)
    else:
        pair, leads = column % PAIRS, column < PAIRS
        partner = tl.where(leads, column + PAIRS, column - PAIRS)
    turned = column < 2 * PAIRS
    c = tl.load(cos + token * PAIRS + pair, turned, other=1.0)
    s = tl.load(sin + token * PAIRS + pair, turned, other=0.0)
    row = x + token * token_stride + head * head_stride
    mask = (head < heads) & (column < WIDTH)
    y = load_float(row + column, mask) * c + load_float(row + partner, mask & turned) * tl.where(leads, -s, s)
    tl.store(out + (token * heads + head) * WIDTH + column, y, mask)


@triton.jit
def _activation(x, NAME: tl.constexpr):
    """The value and the derivative of x times a distribution function of x."""
    if NAME == "silu":
        share = tl.sigmoid(x)
        density = share * (1 - share)
    elif NAME == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        tl.static_assert(NAME == "gelu_tanh")
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        density = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    return x * share, share + x * density


@triton.jit
def _gated(gate, gate_stride, up, up_stride, out, width, NAME: tl.constexpr, BLOCK: tl.constexpr):
    token, column = program(0), program(1) * BLOCK + indices(BLOCK)
    mask = column < width
    value, _ = _activation(load_float(gate + token * gate_stride + column, mask), NAME)
    tl.store(out + token * width + column, value * load_float(up + token * up_stride + column, mask), mask)


@triton.jit
def _gated_backward(
    gate, gate_stride, up, up_stride, grad, out, width, NAME: tl.constexpr, BLOCK: tl.constexpr
):
    token, column = program(0), program(1) * BLOCK + indices(BLOCK)
    mask = column < width
    value, slope = _activation(load_float(gate + token * gate_stride + column, mask), NAME)
    g = load_float(grad + token * width + column, mask)
    target = out + token * 2 * width + column
    tl.store(target, g * slope * load_float(up + token * up_stride + column, mask), mask)
    tl.store(target + width, g * value, mask)
