"""Reading a rank's slices of a quantised weight without dequantising them."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from loaders.quantized.sources import CodedMatrix, CodedStack
from loaders.quantized.weight import LocalWeight, Quantized, join_bands
from loaders.tensors.sources import Source
from loaders.tensors.views import Joined, Transposed
from parallel.placement import Box, Placement, Region

T = TypeVar("T")


def local_weight(
    source: Source, placement: Placement, forms: Sequence[Region], device: torch.device
) -> LocalWeight | None:
    """The quantised weight whose pieces lie at `forms`.

    None if the weight must be dense: some piece is not quantised, or the experts differ in their codes.
    """
    if not forms or not all(_coded_source(source, form.key) for form in forms):
        return None
    bands = banded(placement, [read_codes(source, form) for form in forms])
    for band in bands:
        if any(part.code != band[0].code for part in band):
            return None
    return LocalWeight(placement.shape, join_bands(bands), device)


def is_quantized(source: Source, key: str) -> bool:
    return key in source.tensors and _coded_source(source, key) is not None


def read_codes(source: Source, region: Region) -> Quantized:
    """The codes and scales in a region of a tensor that `is_quantized`."""
    matrix: Source | None = _coded_source(source, region.key)
    if isinstance(matrix, CodedStack):
        expert = region.box[0]
        assert isinstance(expert, int)
        matrix = matrix.expert(expert)
    assert isinstance(matrix, CodedMatrix)
    return matrix.quantized(*used_sides(region))


def used_sides(region: Region) -> tuple[range, range]:
    """The outputs and the inputs of a region of a matrix."""
    first, second = (side for side in region.box if isinstance(side, range))
    return (second, first) if region.transposed else (first, second)


def banded(placement: Placement, parts: Sequence[T]) -> list[list[T]]:
    """Sort `parts`, one for each piece of a weight, by band of rows and then by expert."""
    has_experts = len(placement.shape) == 3
    bands: dict[Box, list[T]] = {}
    # Pieces come in the order of their experts, and within each expert in the order of their rows.
    for piece, part in zip(placement.pieces, parts, strict=True):
        rows = piece.target[1:] if has_experts else piece.target
        bands.setdefault(rows, []).append(part)
    return list(bands.values())


def _coded_source(source: Source, key: str) -> CodedMatrix | CodedStack | None:
    """The quantised source that a tensor comes from, if it has only been renamed or transposed since."""
    while isinstance(source, Joined | Transposed):
        if isinstance(source, Joined):
            source, key = source.places[key]
        else:
            source = source.source
    return source if isinstance(source, CodedMatrix | CodedStack) else None
