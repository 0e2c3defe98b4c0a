"""A generation config from GGUF's metadata, into which the converter copies the checkpoint's own."""

from typing import Any

from loaders.files.fields import Fields

_PREFIX = "general.sampling."
_FILTERS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# The samplers that zoo lacks, each with the values at which it does nothing. A penalty over the last -1
# tokens is one over all of them.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "sequence": (None, ""),
    "mirostat": (None, 0),
    "xtc_probability": (None, 0),
    "penalty_last_n": (None, -1),
}
# These keep their GGUF names in the config, where generation refuses them and a caller can drop them.
REFUSED_FIELDS = tuple(_PREFIX + key for key in _UNSUPPORTED)


def generation_config(fields: Fields, stops: list[int]) -> dict[str, Any]:
    """`fields` is all of a file's metadata, and `stops` are the tokens that end a reply."""
    config = _filters(fields)
    if stops:
        config["eos_token_id"] = stops
    if suppressed := fields.listed("tokenizer.ggml.suppress_tokens", int):
        config["suppress_tokens"] = suppressed
    penalty = _number(fields, "penalty_repeat")
    has_penalty = penalty not in (None, 1) and fields.get(_PREFIX + "penalty_last_n") != 0
    if has_penalty:
        config["repetition_penalty"] = penalty
    for key, inactive_values in _UNSUPPORTED.items():
        value = fields.get(_PREFIX + key)
        is_moot = key == "penalty_last_n" and not has_penalty
        if value not in inactive_values and not is_moot:
            config[_PREFIX + key] = value
    return config


def _filters(fields: Fields) -> dict[str, Any]:
    """llama.cpp has no switch for sampling: it samples, unless the temperature is 0 or less."""
    values = {name: _number(fields, key) for key, name in _FILTERS.items()}
    filters = {name: value for name, value in values.items() if value is not None}
    if not filters or filters.get("temperature", 1) <= 0:
        return {}
    if "top_k" in filters:
        filters["top_k"] = max(filters["top_k"], 0)
    return {"do_sample": True, **filters}


def _number(fields: Fields, key: str) -> float | None:
    if fields.get(_PREFIX + key) is None:
        return None
    value = fields.number(_PREFIX + key)
    # The file holds a float32, in which the config's 0.7 has become 0.699999988. Rounding undoes that.
    return value if isinstance(value, int) else float(f"{value:.7g}")
