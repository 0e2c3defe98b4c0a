"""Scales for an FP8 KV cache, measured on sample prompts and written to a file."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from loaders.files.atomic_write import write_whole
from loaders.saving.output_checks import check_output
from loaders.tensors.kv_scales import scale_file_text
from zoo.client.client import Client
from zoo.client.scoring.passes import Passes
from zoo.core.load_options import Name
from zoo.core.prompt import Prompt
from zoo.definition.blueprint import Blueprint
from zoo.kernels.attention import FP8
from zoo.rank.scoring import kv_peaks

# Other text will exceed the sample's largest value. FP8 has an exponent, so room for that costs no precision.
_HEADROOM = 2


def write_calibrated_scales(
    client: Client,
    passes: Passes,
    blueprint: Blueprint,
    model_type: str,
    prompts: Sequence[Prompt],
    file: Name,
) -> None:
    if not blueprint.specs:
        raise ValueError("this model has no layer whose cache can be FP8, so there is nothing to calibrate")
    if not prompts:
        raise ValueError("calibration needs at least one prompt")

    fp8 = torch.finfo(FP8)
    peaks_by_tp_rank: list[dict[int, float]] = [{} for _ in range(blueprint.layout.tp)]
    for batch in passes.batches(prompts, adapter=None):
        for tp_rank, layer, peak in client.call(kv_peaks, batch):
            if not math.isfinite(peak):
                raise ValueError(f"the keys or values of layer {layer} are not finite, so give no scales")
            peaks = peaks_by_tp_rank[tp_rank]
            peaks[layer] = max(peak, peaks.get(layer, fp8.tiny))

    factor = _HEADROOM / fp8.max
    scales = []
    for peaks in peaks_by_tp_rank:
        scales.append({layer: peak * factor for layer, peak in peaks.items()})
    if client.is_first_caller:
        output = Path(os.path.expanduser(file))
        check_output(output)
        write_whole(output, scale_file_text(model_type, scales))
