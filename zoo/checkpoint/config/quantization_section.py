"""Finds a config's `quantization_config`, which some tools write in another place or under another name."""

from collections.abc import Callable
from typing import Any

import torch

from loaders.tensors.sources import Source
from zoo.checkpoint.config.paths import ConfigDict

QUANTIZATION = "quantization_config"
_BUFFER_DTYPES = (torch.int64, torch.bool)  # of stored positions, tables of ids and masks, but of no codes


def with_quantization_in_place(
    stored: ConfigDict, open_weights: Callable[[], Source | None]
) -> dict[str, Any]:
    """The `stored` config with at most one `quantization_config`, at its top.

    `open_weights` gives the checkpoint's tensors, or None if they are not at hand.
    """
    fields = dict(stored)
    nested_section = _take_nested_section(fields)
    older_section = _take_compression_config(fields)
    misplaced = nested_section or older_section
    if misplaced and not fields.get(QUANTIZATION) and not _was_dequantized(fields, open_weights):
        fields[QUANTIZATION] = misplaced

    # DeepSeek V4 has this setting beside the section.
    if "expert_dtype" in fields and isinstance(fields.get(QUANTIZATION), dict):
        fields[QUANTIZATION] = {"expert_dtype": fields["expert_dtype"], **fields[QUANTIZATION]}
    return fields


def _take_nested_section(fields: dict[str, Any]) -> Any:
    """Remove the `quantization_config` within `text_config` from `fields`, and return it."""
    text_config = fields.get("text_config")
    if not (isinstance(text_config, dict) and text_config.get(QUANTIZATION)):
        return None
    fields["text_config"] = dict(text_config)
    return fields["text_config"].pop(QUANTIZATION)


def _take_compression_config(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Remove compressed-tensors' older `compression_config` from `fields`, and return it in today's form."""
    section = fields.get("compression_config")
    # A section that speaks only of sparsity leaves the weights as they are.
    if not (isinstance(section, dict) and (section.get("config_groups") or section.get(QUANTIZATION))):
        return None
    section = dict(fields.pop("compression_config"))
    inner = section.pop(QUANTIZATION, None)
    if isinstance(inner, dict):
        section |= inner
    return section | {"quant_method": "compressed-tensors"}


def _was_dequantized(fields: ConfigDict, open_weights: Callable[[], Source | None]) -> bool:
    """Whether the tensors show that a misplaced section is a leftover, beside weights that are all plain.

    A folder that zoo saved may have such a leftover. Every save of zoo's spells the dtype in both ways, so no
    other checkpoint's weights are opened, or downloaded, this early.
    """
    if not {"dtype", "torch_dtype"} <= fields.keys():
        return False
    weights = open_weights()
    if weights is None:
        return False
    return all(tensor.is_plain or tensor.dtype in _BUFFER_DTYPES for tensor in weights.tensors.values())
