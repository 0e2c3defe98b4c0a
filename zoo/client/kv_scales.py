"""Scales for the layers of an FP8 cache that neither the checkpoint nor `kv_scales=` gives any."""

import math
from collections.abc import Callable, Container
from typing import Any

import torch

from loaders.tensors.kv_scales import Scales
from zoo.definition.blueprint import Blueprint
from zoo.kernels.attention import FP8
from zoo.rank.scoring import key_and_value_peaks

_PROBE_TOKENS = 64
# Text has given up to 1.5 times the probe's largest value. FP8 has an exponent, so room costs no precision.
_LARGEST = torch.finfo(FP8).max / 4
# With a smaller peak than this, most values would be subnormal and lose digits.
_SMALLEST = torch.finfo(FP8).smallest_normal * 4


def measured_scales(
    call: Callable[..., Any], blueprint: Blueprint, given: Container[int], limit: int
) -> Scales:
    """Runs one fixed prompt of at most `limit` tokens through `call`, unless every layer is in `given`.

    The scales are the same on every rank, so that they do not depend on the layout.
    """
    peaks = {layer: (0.0, 0.0) for layer in blueprint.specs if layer not in given}
    if not peaks:
        return {}
    # The upper half of a vocabulary holds the placeholders for images, and the first ids are special too.
    family = blueprint.family
    ids = torch.linspace(family.vocabulary // 8, family.vocabulary // 2, min(_PROBE_TOKENS, limit))
    for _, layer, keys, values in call(key_and_value_peaks, [family.prompt(ids.long().tolist(), {})]):
        if layer not in peaks:
            continue
        if not math.isfinite(keys + values):
            raise ValueError(f"the keys or values of layer {layer} are not finite, so FP8 cannot hold them")
        peaks[layer] = (max(keys, peaks[layer][0]), max(values, peaks[layer][1]))
    return {
        layer: [(_scale(keys), _scale(values))] * blueprint.layout.tp
        for layer, (keys, values) in peaks.items()
    }


def _scale(peak: float) -> float:
    """1 where FP8 holds the values as they are. Otherwise a power of two, which adds no rounding."""
    if peak < 1e-20 or _SMALLEST <= peak <= _LARGEST:
        return 1.0
    return 2.0 ** math.ceil(math.log2(peak / _LARGEST))
