"""transformers' `rope_parameters` from GGUF's metadata and its tensors of rotary factors."""

import math
from typing import Any

import numpy as np

from loaders.errors import CheckpointError
from loaders.files.fields import Fields
from loaders.formats.gguf.container import Container

ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_SCALING = "rope.scaling."
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# Without YaRN these mean nothing.
YARN_KEYS = tuple(
    f"{_SCALING}yarn_{key}" for key in ("beta_fast", "beta_slow", "truncate", "ext_factor", "attn_factor")
)


def rope_parameters(
    architecture: str, fields: Fields, container: Container, head_size: int
) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": fields.number("rope.freq_base", 10000.0)}
    if architecture != "phi3":  # no other has a part of each head that is not rotated
        fields.choice("rope.dimension_count", [head_size], head_size)
    rotated = fields.size("rope.dimension_count", head_size)
    fields.choice("rope.dimension_count_swa", [rotated], rotated)
    if rotated != head_size:
        rope["partial_rotary_factor"] = rotated / head_size
    return rope | _scaling(architecture, fields, container, rope["rope_theta"])


def _scaling(architecture: str, fields: Fields, container: Container, theta: float) -> dict[str, Any]:
    kind = fields.choice(f"{_SCALING}type", ["none", "linear", "yarn", "longrope"], "linear")
    factor = fields.number(f"{_SCALING}factor", fields.number("rope.scale_linear", 0))
    is_scaled = kind != "none" and factor not in (0, 1)
    length = fields.size("context_length")
    original = length
    if fields.get(f"{_SCALING}original_context_length"):
        original = fields.size(f"{_SCALING}original_context_length")
    magnitude = fields.positive(f"{_SCALING}attn_factor", 1)
    divisors, long, short = (_factors(container, name) for name in ROTARY_TENSORS)
    if sum(map(bool, (is_scaled, divisors, long or short))) > 1:
        given = [name for name in ROTARY_TENSORS if name in container.tensors]
        given += [f"{_SCALING}factor={factor}"] if is_scaled else []
        raise CheckpointError(f"{container.path} scales its rotary in two ways, with {' and '.join(given)}")
    if long or short or kind == "longrope":
        if not (long and short):
            raise CheckpointError(
                f"{container.path} uses longrope, but lacks {ROTARY_TENSORS[2 if long else 1]}"
            )
        return _longrope(long, short, length, original, magnitude)
    if kind == "yarn" and is_scaled:
        return _yarn(architecture, fields, factor, magnitude) | {_ORIGINAL_LENGTH: original}
    if divisors:
        llama3 = _llama3(np.array(divisors), theta) if magnitude == 1 else None
        return llama3 or _longrope(divisors, divisors, length, length, magnitude)
    fields.choice(f"{_SCALING}attn_factor", [1], 1)
    return {"rope_type": "linear", "factor": factor} if is_scaled else {}


def _factors(container: Container, name: str) -> list[float]:
    entry = container.tensors.get(name)
    return entry.values().ravel().tolist() if entry else []


def _longrope(
    long: list[float], short: list[float], length: int, original: int, magnitude: float
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "long_factor": long,
        "short_factor": short,
        "factor": length / original,
        "attention_factor": magnitude,
        _ORIGINAL_LENGTH: original,
    }


def _yarn(architecture: str, fields: Fields, factor: float, magnitude: float) -> dict[str, Any]:
    """`magnitude` multiplies the one that YaRN gives to cosines and sines."""
    # The config of gpt-oss turns truncation off, and older converters do not record that.
    truncates = fields.flag(f"{_SCALING}yarn_truncate", architecture != "gpt-oss")
    rope: dict[str, Any] = {"rope_type": "yarn", "factor": factor, "truncate": truncates}
    for beta in ("beta_fast", "beta_slow"):
        if fields.get(f"{_SCALING}yarn_{beta}") is not None:
            rope[beta] = fields.positive(f"{_SCALING}yarn_{beta}")
    fields.choice(f"{_SCALING}yarn_ext_factor", [1, -1], 1)  # -1 stands for the usual 1
    usual = 1 + 0.1 * math.log(max(factor, 1))
    stated = fields.number(f"{_SCALING}yarn_attn_factor", usual)
    if not math.isclose(stated, usual, rel_tol=1e-6):
        raise CheckpointError(
            f"{fields.where} sets {_SCALING}yarn_attn_factor={stated:.6g}, which may be a config's "
            "attention_factor or its attn_factor, and those differ. Remove the key with "
            "`gguf-new-metadata --remove-metadata`, and give any attention_factor in config="
        )
    if magnitude != 1:
        rope["attention_factor"] = usual * magnitude
    return rope


def _llama3(divisors: np.ndarray, theta: float) -> dict[str, Any] | None:
    """Llama 3's scaling is stored as what it divides each frequency by. None if these are other numbers."""
    factor = float(divisors.max())
    original = 8192
    turns = original * theta ** -(np.arange(len(divisors)) / len(divisors)) / (2 * math.pi)
    smooth = ((turns - 1) / 3).clip(0, 1)
    if not np.allclose(divisors, 1 / ((1 - smooth) / factor + smooth), rtol=1e-5):
        return None
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        _ORIGINAL_LENGTH: original,
    }
