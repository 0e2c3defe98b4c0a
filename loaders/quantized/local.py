"""Gathers a rank's slices of a weight without dequantising them."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from loaders.quantized.sources import CodedMatrix, CodedStack
from loaders.quantized.weight import LocalWeight, Quantized, joined_bands
from loaders.tensors.sources import Joined, Source, Transposed
from parallel.placement import Box, Placement, Region

T = TypeVar("T")


def _layer(source: Source, key: str) -> CodedMatrix | CodedStack | None:
    while isinstance(source, Joined | Transposed):
        source, key = source.places[key] if isinstance(source, Joined) else (source.source, key)
    return source if isinstance(source, CodedMatrix | CodedStack) else None


def _part(layer: Source, region: Region) -> Quantized:
    if isinstance(layer, CodedStack):
        assert isinstance(region.box[0], int)
        layer = layer.expert(region.box[0])
    assert isinstance(layer, CodedMatrix)
    return layer.quantized(*used_sides(region))


def codes_of(source: Source, region: Region) -> Quantized:
    """For a region of a tensor that `is_quantized`."""
    layer = _layer(source, region.key)
    assert layer is not None
    return _part(layer, region)


def is_quantized(source: Source, key: str) -> bool:
    return key in source.tensors and _layer(source, key) is not None


def used_sides(region: Region) -> tuple[range, range]:
    """The outputs and the inputs of a region of a matrix."""
    first, second = (side for side in region.box if isinstance(side, range))
    return (second, first) if region.transposed else (first, second)


def banded(placement: Placement, parts: Sequence[T]) -> list[list[T]]:
    """`parts`, one for each piece of a weight, by band of rows and then by expert."""
    bands: dict[Box, list[T]] = {}
    routed = len(placement.shape) == 3
    # Pieces come in the order of their experts, and within each in the order of their rows.
    for piece, part in zip(placement.pieces, parts, strict=True):
        bands.setdefault(piece.target[routed:], []).append(part)
    return list(bands.values())


def local_weight(
    source: Source, placement: Placement, forms: Sequence[Region], device: torch.device
) -> LocalWeight | None:
    """The weight whose pieces lie at `forms`, or None if it must be dense, as when some of them are."""
    layers = [layer for form in forms if (layer := _layer(source, form.key))]
    if not layers or len(layers) < len(forms):
        return None
    parts = list(map(_part, layers, forms))
    bands = banded(placement, parts)
    if any(part.code != band[0].code for band in bands for part in band):
        return None
    return LocalWeight(placement.shape, joined_bands(bands), device)
