"""The paged cache, whose pages hold `[kv_heads, PAGE, head_size]`.

FP8 is handled as bytes, because Triton has no e4m3fn type before sm_89.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels import attention
from zoo.kernels.attention import FP8, LayerCache
from zoo.kernels.triton.common import aligned, alignment, indices, launch, program
from zoo.kernels.triton.hardware import on_hopper

PAGE = tl.constexpr(attention.PAGE)


def stored(cache: LayerCache) -> tuple[Tensor, Tensor, Tensor | None]:
    """The keys, the values and, if they are FP8, their scales."""
    if cache.keys.dtype == FP8:
        return cache.keys.view(torch.uint8), cache.values.view(torch.uint8), cache.scales
    return cache.keys, cache.values, None


def readable(cache: LayerCache) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `stored`, but FP8 stays FP8 where the hardware converts it."""
    keys, values, scales = stored(cache)
    return (cache.keys, cache.values, scales) if on_hopper(keys) else (keys, values, scales)


def write_cache(k: Tensor, v: Tensor, cache: LayerCache, slots: Tensor) -> None:
    tokens, heads, size = k.shape
    block = triton.next_power_of_2(max(size, v.shape[2]))
    rows = min(max(1024 // block, 1), triton.next_power_of_2(heads))
    inputs = k, *k.stride()[:2], v, *v.stride()[:2], slots.contiguous()
    sizes = {"SIZE": size, "VALUE_SIZE": v.shape[2], "ALIGN": alignment(k, v), "ROWS": rows, "BLOCK": block}
    launch(_write, (tokens, triton.cdiv(heads, rows)), *inputs, *stored(cache), heads, **sizes)


@triton.jit
def slot_offset(page, position, head, heads, SIZE: tl.constexpr):
    return ((page.to(tl.int64) * heads + head) * PAGE + position % PAGE) * SIZE


@triton.jit
def from_fp8(byte):
    """Exact in float16, whose exponent has one more bit and a bias larger by 8."""
    wide = byte.to(tl.uint16)
    bits = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16)
    return (bits.to(tl.float16, bitcast=True) * 256.0).to(tl.float16)


@triton.jit
def to_fp8(x, scale):
    """`x / scale`, saturated and rounded to the nearest even."""
    x = tl.div_rn(x.to(tl.float32), scale)
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # Beside 2^14, float32 has FP8's smallest step, so the addition does the rounding.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xFF
    byte = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
    return (byte | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def _copy(
    source, pages, scales, WHICH: tl.constexpr, slot, head, heads, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    column = indices(BLOCK)[None, :]
    mask = (head < heads) & (column < SIZE)
    x = tl.load(source + column, mask, other=0.0)
    if scales is not None:
        x = to_fp8(x, tl.load(scales + WHICH))
    tl.store(pages + slot_offset(slot // PAGE, slot, head, heads, SIZE) + column, x, mask)


@triton.jit(do_not_specialize=["slots"])
def _write(
    k, k_token, k_head, v, v_token, v_head, slots, keys, values, scales, heads,
    SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, ALIGN: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = program(0)
    head = program(1) * ROWS + indices(ROWS)[:, None]
    slot = tl.load(slots + token)
    if slot < 0:
        return
    key = k + token * aligned(k_token, ALIGN) + head * aligned(k_head, ALIGN)
    value = v + token * aligned(v_token, ALIGN) + head * aligned(v_head, ALIGN)
    _copy(key, keys, scales, 0, slot, head, heads, SIZE, BLOCK)
    _copy(value, values, scales, 1, slot, head, heads, VALUE_SIZE, BLOCK)
