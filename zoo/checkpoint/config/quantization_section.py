"""Finds a config's `quantization_config`, which some tools write in another place or under another name."""

from collections.abc import Callable
from typing import Any

import torch

from loaders.files.folder import Folder
from loaders.formats import transformers
from loaders.quantized import has_quantized_names
from zoo.checkpoint.config.paths import ConfigDict

QUANTIZATION = "quantization_config"
_BUFFER_DTYPES = (torch.int64, torch.bool)  # of stored positions, tables of ids and masks, but of no codes


def with_quantization_in_place(stored: ConfigDict, has_plain_weights: Callable[[], bool]) -> dict[str, Any]:
    """The `stored` config with at most one `quantization_config`, at its top.

    `has_plain_weights` tells whether the checkpoint's tensors are known to be unquantised.
    """
    fields = dict(stored)
    nested_section = _take_nested_section(fields)
    older_section = _take_compression_config(fields)
    misplaced = nested_section or older_section
    if misplaced and not fields.get(QUANTIZATION) and not _was_dequantized(fields, has_plain_weights):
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


def _was_dequantized(fields: ConfigDict, has_plain_weights: Callable[[], bool]) -> bool:
    """Whether the tensors show that a misplaced section is a leftover, beside weights that are all plain.

    A folder that zoo saved may have such a leftover. Every save of zoo's spells the dtype in both ways, so no
    other checkpoint's weights are opened, or downloaded, this early.
    """
    return {"dtype", "torch_dtype"} <= fields.keys() and has_plain_weights()


def are_weights_plain(folder: Folder, config: dict[str, Any]) -> bool:
    """Shards are judged by the names in their index, since a host may have only some of them."""
    if shards := transformers.find_shards(folder, config):
        return not has_quantized_names(shards.file_of)
    tensors = transformers.open_weights(folder, config).tensors
    return all(tensor.is_plain or tensor.dtype in _BUFFER_DTYPES for tensor in tensors.values())
