"""The options of `zoo.load` that every rank needs, with their defaults worked out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from zoo.core.checks import one_of


@dataclass(frozen=True)
class RankOptions:
    devices: tuple[str, ...]  # for each rank
    max_length: int
    width: int  # of the model's hidden states
    stages: int
    kernels: str = "auto"
    trainable: bool = False
    cache_bytes: int | None = None
    chunk_tokens: int | None = None
    prefix_cache: bool = True
    fp8_cache: bool = False
    max_sequences: int | None = None
    max_requests: int = 65536
    draft: str | None = None  # "ngram", "mtp" or "checkpoint"
    activations: str | None = None

    @property
    def on_gpu(self) -> bool:
        return self.devices[0].startswith("cuda")

    @property
    def sequence_slots(self) -> int:
        """The most sequences that a replica runs at once."""
        return self.max_sequences or (256 if self.on_gpu else 64) * self.stages

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step of generation."""
        return self.chunk_tokens or (4096 if self.on_gpu else 512)

    @property
    def pass_tokens(self) -> int:
        """The most in a pass without a cache. Large passes spare Python, and small ones fill a pipeline."""
        tokens = min(max(2**21 // self.width, 2048), 8192)  # Python weighs most on a narrow model
        return self.chunk_tokens or max(self.step_tokens, tokens // self.stages)


def is_fp8(kv_cache_dtype: Any) -> bool:
    return one_of("kv_cache_dtype", kv_cache_dtype, (None, "auto", "fp8")) == "fp8"


def as_devices(device: Any, ranks: int) -> tuple[str, ...]:
    """A device for each rank. The ranks find out for themselves which GPU a bare "cuda" is."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    listed = isinstance(device, Sequence) and not isinstance(device, str)
    if listed and len(device) != ranks:
        raise ValueError(f"device lists {len(device)} devices, but the layout has {ranks} ranks")
    try:
        devices = [torch.device(name) for name in (device if listed else [device] * ranks)]
    except (RuntimeError, TypeError):
        raise ValueError(
            f"device must be 'auto', 'cpu', 'cuda' or a list of devices, not {device!r}"
        ) from None
    kinds = {one_of("a device's type", device.type, ("cpu", "cuda")) for device in devices}
    if len(kinds) > 1:
        raise ValueError(f"device mixes CPUs and GPUs: {device!r}")
    if "cuda" in kinds and not torch.cuda.is_available():
        raise ValueError(f"device={device!r} was asked for, but torch finds no CUDA GPU")
    return tuple(map(str, devices))
