"""Quantised weights for products of integers, through zoo/kernels/cpu/integer.c.

A row's slots lie in chunks of 32, and a chunk is one block with one scale, or two. It takes as many words as
the code has bits, and a word holds something of four successive slots, one in each byte: with 8 bits their
codes, and otherwise low nibbles in the first four words, and the bits above those in the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from loaders.quantized import Code, Quantized
from loaders.quantized.weight import ceil_div
from zoo.kernels.cpu.kernels import CpuKernels
from zoo.kernels.cpu.library import array, dtype_code
from zoo.kernels.quantized.cpu import NativeMatrix, cpu_panel, on_huge_pages
from zoo.kernels.quantized.matrix import Slots, in_panels

_CHUNK = 32
_HALF = 16
_FP4_ZERO = 12  # twice the largest FP4 number, so that twice any of them, plus this, is a natural number
_NIBBLES = 0x0F0F0F0F


class Blocks(NamedTuple):
    """How a weight's columns lie in blocks of `size`."""

    slots: Slots
    size: int

    @classmethod
    def arrange(cls, code: Code, groups: Tensor) -> "Blocks":
        """For each column's group, `[experts, inputs]`."""
        if code.fp8 or (code.table and not code.fp4):
            kind = "FP8" if code.fp8 else "bitsandbytes' 4-bit"
            raise ValueError(f"activations='int8' needs integer or FP4 weights, but these are {kind}")
        has_small_groups = int(groups[0].bincount().max()) <= _HALF
        has_half_block_kernel = code.fp4 or (code.width == 6 and code.zero is not None)
        size = _HALF if has_small_groups and has_half_block_kernel else _CHUNK
        return cls(Slots.arrange(groups, size, _CHUNK // size), size)

    def matrix_bytes(self, code: Code, outputs: int, panel: int, scales: int) -> int:
        """What an `IntegerMatrix` holds, with that many `scales` in a row."""
        experts, blocks = self.slots.groups.shape
        has_min_factors = code.has_mins or (code.zero is None and not code.fp4)
        factors_per_block = int(bool(code.nested)) + int(has_min_factors)
        scale_kinds = 2 if code.has_mins else 1
        row_bytes = blocks * self.size * (code.width or code.bits) // 8
        row_bytes += blocks * factors_per_block
        row_bytes += scales * code.scale_dtype.itemsize * scale_kinds
        padded_outputs = ceil_div(outputs, panel) * panel
        order_bytes = 0 if self.slots.order is None else self.slots.order.nbytes
        return experts * (padded_outputs * row_bytes + 4 * blocks) + order_bytes


class _Scaling(NamedTuple):
    """What gives each block its scale and its minimum: a float that blocks may share, times a byte."""

    places: Tensor  # int32 [experts, blocks]: the index of each block's float
    scales: Tensor
    factors: Tensor | None = None
    min_scales: Tensor | None = None
    min_factors: Tensor | None = None


class IntegerMatrix(NativeMatrix):
    _name = "integer"

    def __init__(
        self, experts: Sequence[Quantized], routed: bool, dtype: torch.dtype, kernels: CpuKernels
    ) -> None:
        self.kernels = kernels
        self.dtype = dtype
        self.routed = routed
        self.experts = len(experts)
        self.outputs, self.inputs = experts[0].codes.shape
        code = experts[0].code
        bits = code.width or code.bits
        zero = _zero_point(code)
        slots, block_size = Blocks.arrange(code, torch.stack([expert.groups for expert in experts]))
        codes = (slots.filled(expert.codes, index, block_size) for index, expert in enumerate(experts))
        words = self._packed([_words(expert_codes, bits) for expert_codes in codes])
        scaling = self._scaling(experts, slots, zero)
        table = None
        if code.fp4:
            table = (2 * code.levels(torch.arange(64) % 16) + zero).to(torch.uint8)
        self._weight = (words, dtype_code(dtype), len(experts), self.outputs, self.inputs)
        self._coding = (
            bits,
            zero,
            _CHUNK // block_size,
            words.shape[2] // bits,
            table,
            0.5 if code.fp4 else 1.0,  # undoes the doubling in the table
            slots.order,
            scaling.places,
            scaling.scales.shape[2],
            dtype_code(scaling.scales.dtype),
            scaling.scales,
            scaling.scales if scaling.min_scales is None else scaling.min_scales,
            scaling.factors,
            scaling.min_factors,
        )
        self._tensors = [words, slots.order, *scaling]

    def _packed(self, parts: list[Tensor]) -> Tensor:
        """The experts' `[outputs, width]` tensors as one, in the kernel's panels."""
        width = max(part.shape[1] for part in parts)
        return on_huge_pages(self.kernels, in_panels(parts, width, cpu_panel(self.kernels)))

    def _scaling(self, experts: Sequence[Quantized], slots: Slots, zero: int) -> _Scaling:
        code = experts[0].code
        with_groups = list(zip(experts, slots.groups.long(), strict=True))
        nested = [(expert.nested, groups) for expert, groups in with_groups if expert.nested]
        if not nested:
            scales = self._packed([expert.scales.to(code.scale_dtype) for expert in experts])
            if code.zero is not None or code.fp4:
                return _Scaling(slots.groups, scales)
            offsets = [(expert.zeros[:, groups] - zero).view(torch.int8) for expert, groups in with_groups]
            return _Scaling(slots.groups, scales, min_factors=self._packed(offsets))

        def scales_and_factors(kind: int) -> tuple[Tensor, Tensor]:
            scales = self._packed([levels.scales[kind] for levels, _ in nested])
            return scales, self._packed([levels.factors[kind][:, groups] for levels, groups in nested])

        places = torch.stack([levels.outer[groups] for levels, groups in nested]).int()
        scales, factors = scales_and_factors(0)
        if not code.has_mins:
            return _Scaling(places, scales, factors)
        return _Scaling(places, scales, factors, *scales_and_factors(1))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors if tensor is not None)

    def assign(self, weight: Tensor) -> None:
        raise ValueError("a quantised weight cannot be changed")

    def rows(self, ids: Tensor, first: int = 0) -> Tensor:
        count = ids.numel()
        return self._written("look_up", (count, self.inputs), array(ids, torch.int64, count), count, first)


def _zero_point(code: Code) -> int:
    """The code that stands for 0. Where each group has its own, the kernel counts it from this one."""
    if code.fp4:
        return _FP4_ZERO
    if code.zero is None:
        return 2 ** ((code.width or code.bits) - 1)
    return code.zero


def _words(codes: Tensor, bits: int) -> Tensor:
    """Int32 `[outputs, chunks * bits]` for `[outputs, slots]`."""
    steps = codes.view(torch.int32).unflatten(1, (-1, _CHUNK // 4))
    if bits == 8:
        return steps.flatten(1)
    words = steps.new_zeros(*steps.shape[:2], bits)
    words[..., :4] = steps[..., ::2] & _NIBBLES | (steps[..., 1::2] & _NIBBLES) << 4
    for step in range(_CHUNK // 4 if bits > 4 else 0):
        word, shift = divmod(step * (bits - 4), 8)
        words[..., 4 + word] |= (steps[..., step] >> 4 & _NIBBLES) << shift
    return words.flatten(1)
