"""transformers' `rope_parameters` from GGUF's metadata and its tensors of rotary factors."""

import math
from typing import Any

import numpy as np

from loaders.errors import CheckpointError
from loaders.files.fields import Fields
from loaders.formats.gguf.container import Container

_DIVISORS = "rope_freqs.weight"
_LONG_FACTORS = "rope_factors_long.weight"
_SHORT_FACTORS = "rope_factors_short.weight"
ROTARY_TENSORS = (_DIVISORS, _LONG_FACTORS, _SHORT_FACTORS)
_SCALING = "rope.scaling."
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# These keys mean nothing in a file that does not use YaRN.
YARN_KEYS = tuple(
    f"{_SCALING}yarn_{key}" for key in ("beta_fast", "beta_slow", "truncate", "ext_factor", "attn_factor")
)


def rope_parameters(
    architecture: str, fields: Fields, container: Container, head_size: int
) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": fields.number("rope.freq_base", 10000.0)}
    if architecture != "phi3":  # only Phi-3 may leave a part of each head unrotated
        fields.choice("rope.dimension_count", [head_size], head_size)
    rotated = fields.size("rope.dimension_count", head_size)
    fields.choice("rope.dimension_count_swa", [rotated], rotated)
    if rotated != head_size:
        rope["partial_rotary_factor"] = rotated / head_size
    return rope | _scaling(architecture, fields, container, rope["rope_theta"])


def _scaling(architecture: str, fields: Fields, container: Container, theta: float) -> dict[str, Any]:
    """The parameters that scale the rotary frequencies, which a file gives as a factor or as tensors."""
    scaling_type = fields.choice(f"{_SCALING}type", ["none", "linear", "yarn", "longrope"], "linear")
    factor = fields.number(f"{_SCALING}factor", fields.number("rope.scale_linear", 0))
    has_factor = scaling_type != "none" and factor not in (0, 1)
    length = fields.size("context_length")
    original_length = length
    if fields.get(f"{_SCALING}original_context_length"):
        original_length = fields.size(f"{_SCALING}original_context_length")
    attention_factor = fields.positive(f"{_SCALING}attn_factor", 1)
    divisors = _tensor_values(container, _DIVISORS)
    long = _tensor_values(container, _LONG_FACTORS)
    short = _tensor_values(container, _SHORT_FACTORS)
    has_longrope_factors = bool(long or short)

    if [has_factor, bool(divisors), has_longrope_factors].count(True) > 1:
        ways = [name for name in ROTARY_TENSORS if name in container.tensors]
        if has_factor:
            ways.append(f"{_SCALING}factor={factor}")
        raise CheckpointError(f"{container.path} scales its rotary in two ways, with {' and '.join(ways)}")
    if has_longrope_factors or scaling_type == "longrope":
        if not (long and short):
            missing = _SHORT_FACTORS if long else _LONG_FACTORS
            raise CheckpointError(f"{container.path} uses longrope, but lacks {missing}")
        return _longrope(long, short, length, original_length, attention_factor)
    if scaling_type == "yarn" and has_factor:
        return _yarn(architecture, fields, factor, attention_factor) | {_ORIGINAL_LENGTH: original_length}
    if divisors:
        llama3 = _llama3(np.array(divisors), theta) if attention_factor == 1 else None
        # Any other divisors amount to a longrope whose factors are the same at every length.
        return llama3 or _longrope(divisors, divisors, length, length, attention_factor)
    fields.choice(f"{_SCALING}attn_factor", [1], 1)
    return {"rope_type": "linear", "factor": factor} if has_factor else {}


def _tensor_values(container: Container, name: str) -> list[float]:
    entry = container.tensors.get(name)
    return entry.values().ravel().tolist() if entry else []


def _longrope(
    long: list[float], short: list[float], length: int, original_length: int, attention_factor: float
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "long_factor": long,
        "short_factor": short,
        "factor": length / original_length,
        "attention_factor": attention_factor,
        _ORIGINAL_LENGTH: original_length,
    }


def _yarn(architecture: str, fields: Fields, factor: float, multiplier: float) -> dict[str, Any]:
    """`multiplier` is applied on top of the attention factor that YaRN gives to cosines and sines."""
    # The config of gpt-oss turns truncation off, and older converters do not record that.
    truncates = fields.flag(f"{_SCALING}yarn_truncate", architecture != "gpt-oss")
    rope: dict[str, Any] = {"rope_type": "yarn", "factor": factor, "truncate": truncates}
    for beta in ("beta_fast", "beta_slow"):
        if fields.get(f"{_SCALING}yarn_{beta}") is not None:
            rope[beta] = fields.positive(f"{_SCALING}yarn_{beta}")
    fields.choice(f"{_SCALING}yarn_ext_factor", [1, -1], 1)  # -1 stands for the usual 1
    usual_factor = 1 + 0.1 * math.log(max(factor, 1))
    stated = fields.number(f"{_SCALING}yarn_attn_factor", usual_factor)
    if not math.isclose(stated, usual_factor, rel_tol=1e-6):
        raise CheckpointError(
            f"{fields.where} sets {_SCALING}yarn_attn_factor={stated:.6g}, which may be a config's "
            "attention_factor or its attn_factor, and those differ. Remove the key with "
            "`gguf-new-metadata --remove-metadata`, and give any attention_factor in config="
        )
    if multiplier != 1:
        rope["attention_factor"] = usual_factor * multiplier
    return rope


def _llama3(divisors: np.ndarray, theta: float) -> dict[str, Any] | None:
    """Llama 3's scaling is stored as what it divides each frequency by. None if these are other numbers."""
    factor = float(divisors.max())
    original_length = 8192
    frequencies = theta ** -(np.arange(len(divisors)) / len(divisors))
    turns = original_length * frequencies / (2 * math.pi)
    # A frequency that turns at most once in the original length is fully scaled, and one that turns four
    # times or more is not scaled at all.
    smooth = ((turns - 1) / 3).clip(0, 1)
    if not np.allclose(divisors, 1 / ((1 - smooth) / factor + smooth), rtol=1e-5):
        return None
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        _ORIGINAL_LENGTH: original_length,
    }
