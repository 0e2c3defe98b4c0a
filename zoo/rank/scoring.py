"""The calls that run whole prompts through the model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.blocks.attention.cached import CachedAttention, cached_attentions
from zoo.core.prompt import Prompt
from zoo.engine.scoring import Reader, Results, run_passes
from zoo.kernels.capture_lock import working_on
from zoo.rank.runtime import Runtime


def read_prompts(
    runtime: Runtime, prompts: Sequence[Prompt], reader: Reader | None, layers: Sequence[int]
) -> Results:
    with working_on(runtime.mesh.device):  # a server scores on a thread of its own
        return run_passes(runtime.serving(), prompts, runtime.options.pass_tokens, reader, layers)


def kv_peaks(runtime: Runtime, prompts: Sequence[Prompt]) -> list[tuple[int, int, float]]:
    """The largest key or value of each tp rank and layer, once for each micro-batch."""
    return [
        (rank, layer, _larger(keys, values))
        for rank, layer, keys, values in key_and_value_peaks(runtime, prompts)
    ]


def _larger(keys: float, values: float) -> float:
    return torch.tensor([keys, values], dtype=torch.float64, device="cpu").max().item()  # NaN prevails


def key_and_value_peaks(runtime: Runtime, prompts: Sequence[Prompt]) -> list[tuple[int, int, float, float]]:
    """As `kv_peaks`, with the largest key and the largest value apart."""
    stage, found = runtime.serving(), []

    def note(module: CachedAttention, inputs: tuple[Tensor, ...]) -> None:
        keys, values = (each.abs().max().item() for each in inputs[1:3])
        found.append((stage.mesh.tp.rank, module.layer, keys, values))

    makers = [block for block in cached_attentions(stage.network) if block.readers is None]
    hooks = [layer.register_forward_pre_hook(note) for layer in makers]
    try:
        run_passes(stage, prompts, runtime.options.pass_tokens, None, ())
    finally:
        for hook in hooks:
            hook.remove()
    return [entry for part in stage.mesh.world.gather_objects(found) for entry in part]
