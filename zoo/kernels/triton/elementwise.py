"""Rotary and gated activations."""

import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.routing import Gate
from zoo.kernels.triton.common import aligned, alignment, indices, launch, load_float, program

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")
_BLOCK = 1024


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    tokens, heads, width = x.shape
    out = x.new_empty(x.shape)
    pairs = cos.shape[-1]
    block = triton.next_power_of_2(pairs)
    kept = triton.next_power_of_2(width - 2 * pairs)
    rows = min(max(_BLOCK // max(block, kept, 1), 1), triton.next_power_of_2(heads))
    sizes = {
        "WIDTH": width,
        "PAIRS": pairs,
        "ALIGN": alignment(x),
        "ROWS": rows,
        "BLOCK": block,
        "KEPT": kept,
    }
    grid = (tokens, triton.cdiv(heads, rows))
    launch(_rotate, grid, x, *x.stride()[:2], cos, sin, out, heads, INTERLEAVED=interleaved, **sizes)
    return out


def gated(gate: Tensor, up: Tensor, name: str) -> Tensor:
    return _run_gate(gate, up, Gate(name), None)


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, name: str) -> Tensor:
    return _run_gate(gate, up, Gate(name), grad)


def gated_by(gate_up: Tensor, gate: Gate) -> Tensor:
    first, second = gate_up.tensor_split(2, -1)
    return _run_gate(first, second, gate, None)


def gated_by_backward(grad: Tensor, gate_up: Tensor, gate: Gate) -> Tensor:
    first, second = gate_up.tensor_split(2, -1)
    return _run_gate(first, second, gate, grad)


def activate(x: Tensor, name: str) -> Tensor:
    return _run_gate(x, None, Gate(name), None)


def _run_gate(first: Tensor, second: Tensor | None, gate: Gate, grad: Tensor | None) -> Tensor:
    """The result, or with `grad` the gradients side by side. Interleaved gates are read from `first`."""
    tokens, width = first.shape
    out = first.new_empty(tokens, width if grad is None else 2 * width)
    inputs = first, first.stride(0), second, 0 if second is None else second.stride(0)
    numbers = None if gate.limit is None else float(gate.limit), float(gate.slope), float(gate.shift)
    block = min(max(triton.next_power_of_2(width), 256), _BLOCK)
    options = {"NAME": gate.activation, "INTERLEAVED": gate.interleaved, "num_warps": block // 256}
    launch(
        _gated,
        (tokens, triton.cdiv(width, block)),
        *inputs,
        grad,
        out,
        width,
        *numbers,
        BLOCK=block,
        **options,
    )
    return out


@triton.jit
def _rotate(
    x, token_stride, head_stride, cos, sin, out, heads, INTERLEAVED: tl.constexpr, WIDTH: tl.constexpr,
    PAIRS: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    token = program(0)
    head = program(1) * ROWS + indices(ROWS)[:, None]
    source = x + token * aligned(token_stride, ALIGN) + head * aligned(head_stride, ALIGN)
    target = out + (token * heads + head) * WIDTH
    live = head < heads
    if PAIRS > 0:
        pair = indices(BLOCK)[None, :]
        c = tl.load(cos + token * PAIRS + pair, pair < PAIRS, other=1.0)
        s = tl.load(sin + token * PAIRS + pair, pair < PAIRS, other=0.0)
        if INTERLEAVED:
            both = indices(2 * BLOCK)[None, :]
            mask = live & (both < 2 * PAIRS)
            a, b = tl.split(tl.reshape(load_float(source + both, mask), (ROWS, BLOCK, 2)))
            tl.store(
                target + both, tl.reshape(tl.join(a * c - b * s, b * c + a * s), (ROWS, 2 * BLOCK)), mask
            )
        else:
            mask = live & (pair < PAIRS)
            a = load_float(source + pair, mask)
            b = load_float(source + PAIRS + pair, mask)
            tl.store(target + pair, a * c - b * s, mask)
            tl.store(target + PAIRS + pair, b * c + a * s, mask)
    if WIDTH > 2 * PAIRS:
        column = 2 * PAIRS + indices(KEPT)[None, :]
        tl.store(target + column, tl.load(source + column, live & (column < WIDTH)), live & (column < WIDTH))


@triton.jit
def _activation(x, slope, NAME: tl.constexpr):
    """The value and the derivative of x times a function of x."""
    if NAME == "silu":
        share = tl.sigmoid(slope * x)
        density = share * (1 - share) * slope
    elif NAME == "relu2":
        share = tl.where(x < 0, 0.0, x)
        density = tl.where(x < 0, 0.0, 1.0)
    elif NAME == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        tl.static_assert(NAME == "gelu_tanh")
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        density = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    return x * share, share + x * density


@triton.jit
def _gated(
    gate, gate_stride, up, up_stride, grad, out, width, limit, slope, shift,
    NAME: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = program(0)
    column = program(1) * BLOCK + indices(BLOCK)
    mask = column < width
    both = program(1) * 2 * BLOCK + indices(2 * BLOCK)
    if INTERLEAVED:
        x, y = tl.split(
            tl.reshape(load_float(gate + token * gate_stride + both, both < 2 * width), (BLOCK, 2))
        )
    else:
        x = load_float(gate + token * gate_stride + column, mask)
        y = 1.0
        if up is not None:
            y = load_float(up + token * up_stride + column, mask)
    if limit is not None:  # these comparisons keep a NaN
        x_clamped = x > limit
        y_clamped = tl.abs(y) > limit
        x = tl.where(x_clamped, limit, x)
        y = tl.where(y_clamped, tl.where(y < 0, -limit, limit), y)
    value, derivative = _activation(x, slope, NAME)
    if grad is None:
        tl.store(out + token * width + column, value * (y + shift), mask)
    else:
        g = load_float(grad + token * width + column, mask)
        row = out + token * 2 * width
        grad_x = g * derivative * (y + shift)
        grad_y = g * value
        if limit is not None:
            grad_x = tl.where(x_clamped, 0.0, grad_x)
            grad_y = tl.where(y_clamped, 0.0, grad_y)
        if INTERLEAVED:
            tl.store(row + both, tl.reshape(tl.join(grad_x, grad_y), (2 * BLOCK,)), both < 2 * width)
        else:
            tl.store(row + column, grad_x, mask)
            tl.store(row + width + column, grad_y, mask)
