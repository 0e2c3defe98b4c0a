"""The calls that run whole prompts through the model."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from zoo.blocks.attention.cached import CachedAttention, cached_attentions
from zoo.core.batch import Batch
from zoo.core.prompt import Prompt
from zoo.engine.readers import Reader
from zoo.engine.scoring import Results, run_passes
from zoo.kernels.capture_lock import working_on
from zoo.rank.edits import refuse_alterations_under_cp
from zoo.rank.runtime import Runtime


def read_prompts(
    runtime: Runtime, prompts: Sequence[Prompt], reader: Reader | None, layers: Sequence[int]
) -> Results:
    """What `reader` makes of each prompt, and the prompts' hidden states at `layers`."""
    refuse_alterations_under_cp(runtime.watch, runtime.mesh)
    # A server scores on a thread of its own, which must keep out of another thread's capture.
    with working_on(runtime.mesh.device):
        return run_passes(runtime.serving(), prompts, runtime.options.pass_tokens, reader, layers)


def key_and_value_peaks(runtime: Runtime, prompts: Sequence[Prompt]) -> list[tuple[int, int, float, float]]:
    """For each micro-batch, tp rank and layer: the rank, the layer, the largest key and the largest value."""
    refuse_alterations_under_cp(runtime.watch, runtime.mesh)
    stage = runtime.serving()
    peaks = []

    def record_peaks(block: CachedAttention, inputs: tuple[Tensor, Tensor, Tensor, Batch]) -> None:
        _, keys, values, batch = inputs
        if batch.is_filler:
            return
        peaks.append((stage.mesh.tp.rank, block.layer, keys.abs().max().item(), values.abs().max().item()))

    hooks = []
    for block in cached_attentions(stage.network):
        if block.readers is None:  # the others read an earlier block's keys and values
            hooks.append(block.register_forward_pre_hook(record_peaks))
    try:
        run_passes(stage, prompts, runtime.options.pass_tokens, reader=None, layers=())
    finally:
        for hook in hooks:
            hook.remove()

    all_peaks = []
    for rank_peaks in stage.mesh.world.gather_objects(peaks):
        all_peaks += rank_peaks
    return all_peaks


def kv_peaks(runtime: Runtime, prompts: Sequence[Prompt]) -> list[tuple[int, int, float]]:
    """As `key_and_value_peaks`, but with only the larger of the two."""
    # Unlike `max`, numpy's maximum is NaN if either value is.
    return [
        (rank, layer, float(np.maximum(key_peak, value_peak)))
        for rank, layer, key_peak, value_peak in key_and_value_peaks(runtime, prompts)
    ]
