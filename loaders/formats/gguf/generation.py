"""A generation config from GGUF's metadata, into which the converter copies the checkpoint's own."""

from typing import Any

from loaders.files.fields import Fields

_PREFIX = "general.sampling."
_FILTERS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# The samplers that zoo lacks, each with the values at which it does nothing. A penalty over the last -1
# tokens is one over all of them.
_UNFOLLOWED: dict[str, tuple[Any, ...]] = {
    "sequence": (None, ""),
    "mirostat": (None, 0),
    "xtc_probability": (None, 0),
    "penalty_last_n": (None, -1),
}
# These keep their GGUF names in the config, where generation refuses them and a caller can drop them.
REFUSED_FIELDS = tuple(_PREFIX + key for key in _UNFOLLOWED)


def generation_config(fields: Fields, stops: list[int]) -> dict[str, Any]:
    """`fields` is all of a file's metadata."""
    config = _filters(fields)
    if stops:
        config["eos_token_id"] = stops
    if suppressed := fields.listed("tokenizer.ggml.suppress_tokens", int):
        config["suppress_tokens"] = suppressed
    unfollowed = {key: fields.get(_PREFIX + key) for key in _UNFOLLOWED}
    penalty = _number(fields, "penalty_repeat")
    if penalty in (None, 1) or unfollowed["penalty_last_n"] == 0:
        del unfollowed["penalty_last_n"]
    else:
        config["repetition_penalty"] = penalty
    for key, value in unfollowed.items():
        if value not in _UNFOLLOWED[key]:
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
    # The file holds 32 bits, which make 0.699999988 of the config's 0.7.
    return value if isinstance(value, int) else float(f"{value:.7g}")
