"""What a decode step costs the host: everything but the model's arithmetic, which is skipped."""

import inspect
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

import zoo
from benchmarks.workloads import Workload
from zoo.kernels.cpu.kernels import CpuKernels

_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
_SETTLING_STEPS = 8  # which hold the capture


def step_seconds(workload: Workload, repeats: int, options: dict[str, Any]) -> float:
    """The mean processor time of the steps in which all sequences decode, in the best of some runs."""
    count, longest, starts = len(workload.lengths), max(workload.lengths) + workload.new_tokens, []

    def captured_rows(kernels: CpuKernels, rows: int) -> int:
        starts.extend([time.process_time()] * (rows == count))
        return count

    def capture(kernels: CpuKernels, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        logits = step().clone()
        return lambda: logits

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # or idle threads would count
    means = []
    with (
        patch.object(CpuKernels, "captured_rows", captured_rows),
        patch.object(CpuKernels, "capture", capture),
        _load(count, longest) as model,
    ):
        for _ in range(repeats):
            starts.clear()
            model.generate(workload.prompts(256), max_tokens=workload.new_tokens, ignore_eos=True, **options)
            steady = starts[_SETTLING_STEPS:]
            means.append((steady[-1] - steady[0]) / (len(steady) - 1))
    return min(means)


def _load(sequences: int, longest: int) -> zoo.Model:
    config = _SIZES | {"max_position_embeddings": longest}
    options: dict[str, Any] = {"config": config, "device": "cpu", "cache_bytes": 2**30, "progress": False}
    options["chunk_tokens"] = sequences * longest // 8
    if "max_sequences" in inspect.signature(zoo.load).parameters:
        return zoo.load("llama", max_sequences=sequences, **options)
    model: Any = zoo.load("llama", **options)  # the first release, in which a CPU's limit was fixed
    engine = model._client.ranks.local.state[model._client.key].engine
    engine.limits = replace(engine.limits, max_sequences=sequences)
    return model
