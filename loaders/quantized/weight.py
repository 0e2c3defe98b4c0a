"""A quantised weight, whatever format it came from.

Each value is a small *code*. The inputs fall into *groups*, and each row has a scale and a zero point for
each group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Code:
    """What a code stands for: itself, its entry in `table`, or an e4m3 number."""

    bits: int  # that a code takes in memory, 4 or 8
    table: tuple[float, ...] | None = None
    fp8: bool = False  # whether a code is an e4m3 number
    fp4: bool = False  # whether the table is e2m1's, in which case there are no zero points
    scale_dtype: torch.dtype = torch.float32  # holds each scale exactly
    width: int | None = None  # how many of the 8 bits are used, if not all
    zero: int | None = None  # the zero point, if all groups have the same
    nested: int | None = None  # how many columns share an outer scale, if there are outer scales
    has_mins: bool = False  # whether each group of a nested code has a minimum in place of a zero point

    @classmethod
    def integer(
        cls, width: int, scale_dtype: torch.dtype, nested: int | None = None, has_mins: bool = False
    ) -> Self:
        """Integers of `width` bits. Without minimums, their zero point is the middle of their range."""
        bits = 4 if width == 4 else 8
        return cls(
            bits,
            scale_dtype=scale_dtype,
            width=None if width == bits else width,
            zero=0 if has_mins else 2 ** (width - 1),
            nested=nested,
            has_mins=has_mins,
        )

    @property
    def flat_dtype(self) -> torch.dtype:
        """What holds each group's scale exactly, once nested ones are multiplied out."""
        return torch.float32 if self.nested else self.scale_dtype

    @property
    def group_bytes(self) -> int:
        """What one group's flat scale and its zero point or minimum take in memory, for one row."""
        scale_bytes = self.flat_dtype.itemsize
        if self.has_mins:
            return scale_bytes + torch.float32.itemsize
        if self.fp4:
            return scale_bytes
        return scale_bytes + torch.uint8.itemsize

    def table_on(self, device: torch.device) -> Tensor | None:
        return None if self.table is None else _table_tensor(self.table, device)

    def levels(self, codes: Tensor) -> Tensor:
        """The float32 values of uint8 `codes`."""
        table = self.table_on(codes.device)
        if table is not None:
            return table[codes.int()]
        if self.fp8:
            return codes.view(torch.float8_e4m3fn).float()
        return codes.float()


@cache
def _table_tensor(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


@dataclass(frozen=True)
class Nested:
    """Scales in two levels. Group g has the scale `scales[0, :, outer[g]] * factors[0, :, g]`.

    If the code has minimums, index 1 of the first axis gives them in the same way.
    """

    outer: Tensor  # int64 [groups]
    scales: Tensor  # [1 or 2, outputs, outer groups]
    factors: Tensor  # int8 [1 or 2, outputs, groups]

    def flat(self) -> Tensor:
        """The two levels multiplied out, as `[1 or 2, outputs, groups]`."""
        return self.scales.float()[..., self.outer] * self.factors


@dataclass(frozen=True)
class Quantized:
    """`weight[o, i] = (level(codes[o, i]) - zeros[o, g]) * scales[o, g] - mins[o, g]`; g is `groups[i]`."""

    code: Code
    codes: Tensor  # uint8 [outputs, inputs]
    groups: Tensor  # int64 [inputs]
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]
    nested: Nested | None = None  # what the scales are made of

    @property
    def mins(self) -> Tensor | None:
        return self.nested.flat()[1] if self.nested and self.code.has_mins else None

    def dense(self) -> Tensor:
        """The weight in float32."""
        values = (self.code.levels(self.codes) - self.zeros[:, self.groups]) * self.scales[:, self.groups]
        mins = self.mins
        return values if mins is None else values - mins[:, self.groups]

    def can_stack_with(self, other: "Quantized") -> bool:
        if self.nested and other.nested and not torch.equal(self.nested.outer, other.nested.outer):
            return False
        return self.code == other.code and torch.equal(self.groups, other.groups)


@dataclass(frozen=True)
class LocalWeight:
    """A rank's weight of `shape`, as bands of rows one below another. A band has a part for each expert.

    A weight that fuses several layers, such as q, k and v, has more than one band only if those layers differ
    in their codes or in their columns' groups.
    """

    shape: tuple[int, ...]
    bands: list[list[Quantized]]
    device: torch.device


def join_bands(bands: list[list[Quantized]]) -> list[list[Quantized]]:
    """The same rows in as few bands as can hold them."""
    runs = [[bands[0]]]  # of neighbouring bands that can be joined
    for band in bands[1:]:
        first_of_run = runs[-1][0]
        if all(map(Quantized.can_stack_with, first_of_run, band)):
            runs[-1].append(band)
        else:
            runs.append([band])
    joined = []
    for run in runs:
        parts_by_expert = zip(*run, strict=True)
        joined.append([stack_rows(parts) for parts in parts_by_expert])
    return joined


def stack_rows(parts: Sequence[Quantized]) -> Quantized:
    """One weight with the rows of `parts` one below another."""
    first = parts[0]
    if len(parts) == 1:
        return first
    nested_parts = [part.nested for part in parts if part.nested]
    nested = None
    if nested_parts:
        nested = Nested(
            outer=nested_parts[0].outer,
            scales=torch.cat([part.scales for part in nested_parts], 1),
            factors=torch.cat([part.factors for part in nested_parts], 1),
        )
    return Quantized(
        code=first.code,
        codes=torch.cat([part.codes for part in parts]),
        groups=first.groups,
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat([part.zeros for part in parts]),
        nested=nested,
    )


def unpack_fields(words: Tensor, bits: int) -> Tensor:
    """The bit fields along the last axis as uint8, lowest bits first. They may straddle words."""
    octets = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    mask = 2**bits - 1
    if 8 % bits == 0:
        fields = [(octets >> shift) & mask for shift in range(0, 8, bits)]
        return torch.stack(fields, -1).flatten(-2)
    # Each field lies within the byte where it starts and the next one.
    next_octets = F.pad(octets[..., 1:], (0, 1))
    pairs = octets.short() | (next_octets.short() << 8)
    start_bits = torch.arange(octets.shape[-1] * 8 // bits) * bits
    shifts = (start_bits % 8).short()
    return ((pairs[..., start_bits // 8] >> shifts) & mask).byte()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
