"""The options of `zoo.load` that every rank needs, checked."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Settings:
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

    @property
    def on_gpu(self) -> bool:
        return self.devices[0].startswith("cuda")

    @property
    def step_tokens(self) -> int:
        """The most tokens in one step of generation."""
        return self.chunk_tokens or (4096 if self.on_gpu else 512)

    @property
    def pass_tokens(self) -> int:
        """The most in a pass without a cache. Large passes spare Python, and small ones fill a pipeline."""
        tokens = min(max(2**21 // self.width, 2048), 8192)  # Python weighs most on a narrow model
        return self.chunk_tokens or max(self.step_tokens, tokens // self.stages)


def whole_number(name: str, value: Any, least: float = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limits = f" from {least} to {most}" if most < math.inf else f" of at least {least}"
        raise ValueError(f"{name} must be a whole number{limits if least > -math.inf else ''}, not {value!r}")
    return int(value)


def number(name: str, value: Any, most: float = math.inf, zero: bool = True) -> float:
    """A finite number from 0, or if not `zero` from above it, up to `most`."""
    valid = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not valid or not 0 <= value <= most or not (zero or value):
        limits = ("at least 0" if zero else "above 0") + (f" and at most {most}" if most < math.inf else "")
        raise ValueError(f"{name} must be a finite number, {limits}, not {value!r}")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def is_fp8(kv_cache_dtype: Any) -> bool:
    return one_of("kv_cache_dtype", kv_cache_dtype, (None, "auto", "fp8")) == "fp8"


def as_dtype(dtype: Any) -> torch.dtype:
    return DTYPES[one_of("dtype", str(dtype).removeprefix("torch."), DTYPES)]


def as_devices(device: Any, ranks: int) -> tuple[str, ...]:
    """A device for each rank. A bare "cuda" stands for the GPU that has the rank's number on its host."""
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
