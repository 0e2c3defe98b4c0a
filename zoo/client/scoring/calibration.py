"""Scales for an FP8 KV cache, measured on sample prompts."""

import math
import os
from pathlib import Path

import torch

from loaders.saving.outputs import check_output, write_whole
from loaders.tensors.kv_scales import scale_file_text
from zoo.checkpoint.checkpoint import Name
from zoo.client.handle import Handle
from zoo.kernels.attention import FP8
from zoo.rank.scoring import kv_peaks
from zoo.text.prompts import Prompts

# Other text will exceed the sample's largest value. FP8 has an exponent, so room for that costs no precision.
_HEADROOM = 2


class Calibrating(Handle):
    def calibrate(self, prompts: Prompts, file: Name) -> None:
        """Write the JSON file that `kv_scales=` takes, from the largest keys and values of `prompts`."""
        if not self._loaded.blueprint.specs:
            raise ValueError(
                "this model has no layer whose cache can be FP8, so there is nothing to calibrate"
            )
        if not (read := self._reader.read(prompts)):
            raise ValueError("calibration needs at least one prompt")
        peaks: list[dict[int, float]] = [{} for _ in range(self._loaded.blueprint.layout.tp)]
        for part in self._portions(self._adapted(read, None)):
            for rank, layer, peak in self._call(kv_peaks, part):
                if not math.isfinite(peak):
                    raise ValueError(f"the keys or values of layer {layer} are not finite, so give no scales")
                peaks[rank][layer] = max(peak, peaks[rank].get(layer, torch.finfo(FP8).tiny))
        factor = _HEADROOM / torch.finfo(FP8).max
        scales = [{layer: peak * factor for layer, peak in layers.items()} for layers in peaks]
        text = scale_file_text(self._loaded.checkpoint.model_type, scales)
        if self._is_first_caller:
            output = Path(os.path.expanduser(file))
            check_output(output)
            write_whole(output, text)
