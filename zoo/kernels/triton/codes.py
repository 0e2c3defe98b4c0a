"""Decoding a tile of quantised weights in registers.

Arithmetic limits a 4-bit product before memory does, so two weights are decoded at a time, in the halves of
a register. A tensor core gives a thread the columns `8 * h + 2 * t` and the next, where t is its place among
four. So the slots of each four words are *shuffled*: those two columns are field h of each half of word t.
"""

import triton
import triton.language as tl

from loaders.quantized import Code


def kind_of(code: Code, has_zeros: bool) -> str:
    """How `decoded` reads the code."""
    if code.fp8:
        return "shifted e4m3" if has_zeros else "e4m3"
    if code.has_mins:
        return "less mins"
    if code.table is None:
        return f"int{code.bits}"
    return "e2m1" if code.fp4 else "table"


@triton.jit
def shuffled(x, BITS: tl.constexpr):
    """`[rows, slots]` in the order of `decoded`."""
    parts = tl.reshape(x, (x.shape[0], x.shape[1] * BITS // 128, 4, 2, 16 // BITS))
    return tl.reshape(tl.permute(parts, (0, 1, 4, 2, 3)), x.shape)


@triton.jit
def unshuffled(x, BITS: tl.constexpr):
    parts = tl.reshape(x, (x.shape[0], x.shape[1] * BITS // 128, 16 // BITS, 4, 2))
    return tl.reshape(tl.permute(parts, (0, 1, 3, 4, 2)), x.shape)


@triton.jit
def _halves(pairs):
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))


@triton.jit
def _small_floats(pairs, dtype: tl.constexpr, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr):
    """A 256th of each number, exactly, by moving its bits into `dtype`'s. The loader has refused NaN."""
    SIZE: tl.constexpr = EXPONENT + MANTISSA
    size = (pairs & ((1 << SIZE) - 1) * 0x10001) << (dtype.fp_mantissa_width - MANTISSA)
    sign = (pairs & (1 << SIZE) * 0x10001) << (15 - SIZE)
    UNIT: tl.constexpr = 2.0 ** (dtype.exponent_bias - ((1 << EXPONENT - 1) - 1) - 8)
    return _halves(size | sign).to(dtype, bitcast=True) * UNIT


@triton.jit
def _levels(pairs, zero, table, dtype: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr):
    """Each level less its zero point, in `dtype` if that holds it exactly, and a factor that it lacks."""
    factor = 1.0
    codes = pairs & ((1 << BITS) - 1) * 0x10001
    if KIND == "e4m3":
        levels = _small_floats(pairs, dtype, 4, 3)
        factor = 256.0
    elif KIND == "e2m1":
        levels = _small_floats(pairs, dtype, 2, 1)
        factor = 256.0
    elif KIND == "shifted e4m3":
        levels = _small_floats(pairs, tl.float16, 4, 3).to(tl.float32) * 256 - zero.to(tl.float32)
    elif KIND == "less mins":
        levels = _halves(codes).to(tl.float32)
    elif KIND == "table":
        levels = tl.load(table + _halves(codes)) - zero.to(tl.float32)
    elif dtype.fp_mantissa_width >= BITS:
        # As the mantissa of a number whose last bit is worth 1. A conversion would be eight times as slow.
        BASE: tl.constexpr = (dtype.exponent_bias + dtype.fp_mantissa_width) << dtype.fp_mantissa_width
        levels = _halves(codes | BASE * 0x10001).to(dtype, bitcast=True)
        levels -= (zero.to(tl.int16) | BASE).to(dtype, bitcast=True)
    else:
        levels = (_halves(codes).to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        levels -= (zero.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
    return levels, factor


@triton.jit
def _for_each_word(pointers, mask, WORDS: tl.constexpr):
    """Loads `[outputs, runs]`, and shapes it to meet `[outputs, words // 4, fields // 2, 4, 2]`."""
    x = tl.load(pointers, mask, other=0)
    SIDE: tl.constexpr = x.shape[0]
    RUNS: tl.constexpr = x.shape[1]
    if RUNS * 4 > WORDS:
        x = tl.reshape(
            tl.broadcast_to(x[:, :, None], (SIDE, RUNS, WORDS // RUNS)), (SIDE, WORDS // 4, 1, 4, 1)
        )
    else:
        x = tl.broadcast_to(x[:, :, None], (SIDE, RUNS, WORDS // 4 // RUNS))
        x = tl.reshape(x, (SIDE, WORDS // 4, 1, 1, 1))
    return x


@triton.jit
def decoded(
    expert, output, step, words, scales, zeros, groups, table, panels, word_count, group_count,
    dtype: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr, PANEL: tl.constexpr, RUN: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """The shuffled `[outputs, DEPTH]` weights of one step's slots.

    Each run of `RUN` words lies in one group. Without `groups`, run r lies in group r, or else in the last.
    """
    SIDE: tl.constexpr = output.shape[0]
    WORDS: tl.constexpr = DEPTH * BITS // 32
    RUNS: tl.constexpr = (WORDS + RUN - 1) // RUN
    panel = expert * panels + output // PANEL
    lane = output % PANEL
    output_mask = output < panels * PANEL

    word = step * WORDS + tl.arange(0, RUNS)[None, :] * (WORDS // RUNS)
    if groups is None:
        group = tl.minimum(word // RUN, group_count - 1)
    else:
        group = tl.load(groups + expert * word_count + word, word < word_count, other=0)
    at = (panel * group_count * PANEL + lane)[:, None]
    scale = _for_each_word(scales + at + group * PANEL, output_mask[:, None], WORDS).to(tl.float32)
    zero = None if zeros is None else _for_each_word(zeros + at + group * PANEL, output_mask[:, None], WORDS)

    # With two axes, the compiler would transpose this tile on its way to shared memory, a word at a time.
    word = tl.arange(0, WORDS // 4)[None, :, None] * 4 + tl.arange(0, 4)[None, None, :]
    pointers = (
        words + (panel * word_count * PANEL + lane)[:, None, None] + word * PANEL + step * (WORDS * PANEL)
    )
    fields = tl.load(pointers, output_mask[:, None, None] & (word < word_count - step * WORDS), other=0)
    shifts = tl.reshape(tl.arange(0, 16 // BITS) * BITS, (1, 1, 16 // BITS, 1))
    pairs = fields[:, :, None, :] >> shifts
    levels, factor = _levels(pairs, zero, table, tl.float16 if dtype == tl.float32 else dtype, KIND, BITS)
    scale *= factor
    if KIND == "less mins":
        weights = (levels * scale - zero).to(dtype)
    elif levels.dtype == dtype and dtype != tl.float32:
        high = scale.to(dtype)  # in two parts, the scale loses next to nothing
        low = (scale - high.to(tl.float32)).to(dtype)
        weights = tl.fma(levels, tl.broadcast_to(high, levels.shape), levels * low)
    else:
        weights = (levels.to(tl.float32) * scale).to(dtype)
    return tl.reshape(weights, (SIDE, DEPTH))
