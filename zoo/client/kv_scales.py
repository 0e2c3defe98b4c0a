"""The scales of an FP8 KV cache: those that were given, and those that are measured at load."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from loaders.tensors.kv_scales import Scales, stored_scales
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.client.client import Client
from zoo.core.load_options import Name
from zoo.definition.blueprint import Blueprint
from zoo.kernels.attention import FP8
from zoo.rank.runtime import Runtime
from zoo.rank.scoring import key_and_value_peaks

_FP8 = torch.finfo(FP8)
_PROBE_TOKENS = 64
# Text has given up to 1.5 times the probe's largest value. FP8 has an exponent, so room costs no precision.
_LARGEST_UNSCALED = _FP8.max / 4
# With a smaller peak than this, most values would be subnormal and lose digits.
_SMALLEST_UNSCALED = _FP8.smallest_normal * 4


class KvScales:
    """The scales that `kv_scales=`, the checkpoint or an update of the weights has given."""

    def __init__(self, checkpoint: Checkpoint, blueprint: Blueprint, file: Name | None) -> None:
        self.by_layer = checkpoint.kv_scales(blueprint, file)
        self.tensors = checkpoint.scale_tensors()  # by name, for a save to write with the weights
        self._blueprint = blueprint

    def send_to_ranks(self, client: Client, max_length: int) -> None:
        """Give the ranks these scales, and measured ones for the layers that have none."""
        client.call(Runtime.set_kv_scales, self._measure_missing(client, max_length) | self.by_layer)

    def updated_by(self, tensors: Mapping[str, Tensor]) -> Scales | None:
        """All layers' scales once `tensors` have replaced some. None if they replace none."""
        blueprint = self._blueprint
        new = stored_scales(
            tensors, blueprint.family.heads, blueprint.layout.tp, blueprint.specs, self.by_layer
        )
        return self.by_layer | new if new else None

    def _measure_missing(self, client: Client, max_length: int) -> Scales:
        """Runs one fixed prompt. All ranks get the same scales, which so do not depend on the layout."""
        peaks = {layer: (0.0, 0.0) for layer in self._blueprint.specs if layer not in self.by_layer}
        if not peaks:
            return {}
        # The upper half of a vocabulary holds the placeholders for images, and the first ids are special too.
        family = self._blueprint.family
        ids = torch.linspace(family.vocabulary // 8, family.vocabulary // 2, min(_PROBE_TOKENS, max_length))
        probe = family.prompt(ids.long().tolist(), {})
        for _, layer, keys, values in client.call(key_and_value_peaks, [probe]):
            if layer not in peaks:
                continue
            if not math.isfinite(keys + values):
                raise ValueError(
                    f"the keys or values of layer {layer} are not finite, so FP8 cannot hold them"
                )
            earlier_keys, earlier_values = peaks[layer]
            peaks[layer] = (max(keys, earlier_keys), max(values, earlier_values))
        tp = self._blueprint.layout.tp
        return {layer: [(_scale(keys), _scale(values))] * tp for layer, (keys, values) in peaks.items()}


def _scale(peak: float) -> float:
    """1 where FP8 holds the values as they are. Otherwise a power of two, which adds no rounding."""
    if peak < 1e-20 or _SMALLEST_UNSCALED <= peak <= _LARGEST_UNSCALED:
        return 1.0
    return 2.0 ** math.ceil(math.log2(peak / _LARGEST_UNSCALED))
