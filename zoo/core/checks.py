"""Checks of the values that callers give. `name` is always what the error calls the value."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import torch

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPE_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
}


def whole_number(name: str, value: Any, least: float = 1, most: float = math.inf) -> int:
    """An integer from `least` to `most`, both included. A bool is refused."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if is_integer and least <= int(value) <= most:
        return int(value)

    if least == -math.inf:
        limits = ""
    elif most == math.inf:
        limits = f" of at least {least}"
    else:
        limits = f" from {least} to {most}"
    raise ValueError(f"{name} must be a whole number{limits}, not {value!r}")


def number(name: str, value: Any, most: float = math.inf, zero: bool = True) -> float:
    """A finite number from 0 to `most`. With `zero=False`, 0 itself is refused."""
    is_finite = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if is_finite and 0 <= value <= most and (zero or value != 0):
        return float(value)

    limits = "at least 0" if zero else "above 0"
    if most < math.inf:
        limits += f" and at most {most}"
    raise ValueError(f"{name} must be a finite number, {limits}, not {value!r}")


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in list(choices):  # a list, since the value may be unhashable
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def as_dtype(dtype: Any) -> torch.dtype:
    """The dtype that a `torch.dtype`, its name or a short name such as "bf16" stands for."""
    name = str(dtype).lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    return DTYPES[one_of("dtype", name, DTYPES)]
