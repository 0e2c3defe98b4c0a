"""Quantising plain weights as they are read, by rounding to the nearest level.

A group's codes depend on that group alone, so every layout gets the same weights.
"""

from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.names import Inventory
from loaders.quantized.layer import Scheme
from loaders.quantized.sources import CodedMatrix, CodedStack, quantize_in_chunks
from loaders.quantized.weight import Code, Quantized, ceil_div
from loaders.tensors.sources import Place, Source, Stored
from loaders.tensors.views import Joined


def _scheme(width: int, group_size: int) -> Scheme:
    return Scheme.of(Code.integer(width, torch.bfloat16), group_size)


# For each value of `quantize=`, the scheme for the layers, and then that for the embedding and the head,
# which suffer most from 4 bits.
SCHEMES = {"int8": (_scheme(8, 64), _scheme(8, 64)), "int4": (_scheme(4, 32), _scheme(6, 32))}
# For each number of bits, the places to try for a group's extreme value, as shares of the furthest level.
_EXTREME_SHARES = {4: (1.0, 0.94, 1.06, 0.88), 6: (1.0,), 8: (1.0,)}


def rounded(source: Source, schemes: Mapping[str, Scheme], inventory: Inventory) -> Joined:
    """`source`, which has the model's keys, with those in `schemes` quantised."""
    transposed_keys = inventory.transposed_keys
    places: dict[str, Place] = {key: (source, key) for key in source.tensors}
    for key in places.keys() & schemes.keys():
        source_class = _RoundedStack if len(source.tensors[key].shape) == 3 else _RoundedMatrix
        places[key] = (source_class(source, key, schemes[key], key in transposed_keys), "weight")
    return Joined(places)


class _RoundedMatrix(CodedMatrix):
    """The matrix `key` of `source`, or that of one `expert` if the tensor is a stack."""

    def __init__(
        self, source: Source, key: str, scheme: Scheme, is_transposed: bool, expert: int | None = None
    ) -> None:
        self.source = source
        self.key = key
        self.scheme = scheme
        self.is_transposed = is_transposed
        self.expert = expert
        self.group_size = scheme.columns or 1
        self.tensors = {"weight": Stored(source.tensors[key].shape[-2:], torch.float32)}

    def quantized(self, rows: range, columns: range) -> Quantized:
        # A scale depends on its whole group, so the columns that are read reach to the ends of groups.
        input_count = self.tensors["weight"].shape[0 if self.is_transposed else 1]
        start = columns.start // self.group_size * self.group_size
        stop = min(ceil_div(columns.stop, self.group_size) * self.group_size, input_count)
        values = self._read_plain(slice(rows.start, rows.stop), slice(start, stop))
        kept_columns = range(columns.start - start, columns.stop - start)
        round_rows = partial(self._round, values, kept_columns)
        return quantize_in_chunks(round_rows, range(len(rows)), width=len(columns))

    def _read_plain(self, outputs: slice, inputs: slice) -> Tensor:
        expert = () if self.expert is None else (self.expert,)
        if self.is_transposed:
            return self.source.read(self.key, (*expert, inputs, outputs)).T
        return self.source.read(self.key, (*expert, outputs, inputs))

    def _round(self, values: Tensor, columns: range, rows: range) -> Quantized:
        """Quantise some `rows` of `values`, which start at a group, and keep only `columns`."""
        values = values[rows.start : rows.stop].float()
        padding = -values.shape[1] % self.group_size
        grouped = F.pad(values, (0, padding)).unflatten(1, (-1, self.group_size))
        levels, scales = _nearest_levels(grouped, self.scheme.bits)
        if not scales.isfinite().all():
            raise CheckpointError(f"{self.key} has values that are not finite, so it cannot be quantised")
        code = self.scheme.code
        zero = code.zero or 0
        codes = levels.add_(zero).flatten(1)[:, columns.start : columns.stop].to(torch.uint8)
        groups = torch.arange(columns.start, columns.stop) // self.group_size
        zeros = torch.full(scales.shape, zero, dtype=torch.uint8)
        return Quantized(code, codes, groups, scales, zeros)


class _RoundedStack(CodedStack):
    def __init__(self, source: Source, key: str, scheme: Scheme, is_transposed: bool) -> None:
        self._matrix_of_expert = partial(_RoundedMatrix, source, key, scheme, is_transposed)
        self.tensors = {"weight": Stored(source.tensors[key].shape, torch.float32)}

    def expert(self, index: int) -> Source:
        return self._matrix_of_expert(index)


def _nearest_levels(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Signed levels for `[rows, groups, size]` values, and for each group the tried scale of least error.

    The negative side has one more level, so a scale's sign puts its group's extreme value on that side.
    """
    furthest_level = 2 ** (bits - 1)
    lowest = groups.amin(-1, keepdim=True)
    highest = groups.amax(-1, keepdim=True)
    extreme = torch.where(highest > -lowest, highest, lowest)

    def scales_for(share: float) -> Tensor:
        return (extreme / (-furthest_level * share)).bfloat16().float()

    def levels_for(scales: Tensor) -> Tensor:
        divisors = scales.masked_fill(scales == 0, 1)
        return (groups / divisors).round_().clamp_(-furthest_level, furthest_level - 1)

    def error_for(scales: Tensor) -> Tensor:
        differences = levels_for(scales).mul_(scales).sub_(groups)
        # Each term is a whole number of 64ths of a level, so the sum is exact in any order, on any machine.
        terms = differences.mul_(furthest_level * 64 / extreme).round_()
        return terms.square_().sum(-1, keepdim=True)

    first_share, *other_shares = _EXTREME_SHARES[bits]
    best_scales = scales_for(first_share)
    if other_shares:
        least_error = error_for(best_scales)
        for share in other_shares:
            scales = scales_for(share)
            error = error_for(scales)
            is_better = error < least_error
            best_scales = torch.where(is_better, scales, best_scales)
            least_error = torch.where(is_better, error, least_error)
    return levels_for(best_scales), best_scales[..., 0]
