"""Cheap, exact summaries of a tensor's bits, computed on the tensor's own device."""

import torch
from torch import Tensor

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bits(tensor: Tensor) -> Tensor:
    """A view of the tensor as integers, in which equal NaNs compare equal and sums do not round."""
    return tensor.view(_INTEGERS_BY_SIZE[tensor.itemsize])


def row_checksums(tensor: Tensor) -> Tensor:
    """Two int64 values for each row.

    The sum of the row's bits shows the smallest change. A weighted sum also shows swaps and flipped signs.
    """
    rows = torch.atleast_2d(tensor).flatten(0, -2)
    bits = as_bits(rows)
    bit_sums = bits.sum(1, dtype=bits.dtype)
    weights = torch.arange(1, rows.shape[1] + 1, dtype=torch.float32, device=rows.device).sin()
    weighted_sums = rows.float() @ weights
    return torch.cat([bit_sums.long(), as_bits(weighted_sums).long()])


def axis_checksums(tensor: Tensor) -> list[Tensor]:
    """The sums of the tensor's bits along each of its last two axes. Every device gives the same."""
    bits = as_bits(torch.atleast_2d(tensor))
    return [bits.sum(axis, dtype=bits.dtype).cpu() for axis in (-1, -2)]
