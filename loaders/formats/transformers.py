"""The format of transformers: `config.json`, with safetensors or pickles, single or sharded."""

import math
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.folder import Folder
from loaders.files.listed_names import inside
from loaders.quantized import describes_weights
from loaders.tensors.folders import WEIGHT_ENTRY_FILES, open_entry_file, weights_file
from loaders.tensors.shards import Shards, listed_shards
from loaders.tensors.sources import Source

CONFIG = "config.json"
VERSION_FIELD = "zoo_save_version"  # in the config of a folder that zoo saved
VERSION = 2  # from this version on, a field that transformers ignores counts only if `zoo_follows` lists it
# Older tools describe the quantisation in one of these, and not in the config.
_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_INFINITIES = (math.inf, -math.inf)
_STORED_INFINITIES = ({"__float__": "Infinity"}, {"__float__": "-Infinity"})  # JSON has no such numbers
_MAX_DEPTH = 8  # how far into a config's nested sections and lists infinities are looked for


def detect(folder: Folder) -> bool:
    return folder.has(CONFIG)


def read_config(folder: Folder, config_only: bool = False) -> dict[str, Any]:
    """The config, with infinite numbers as floats, and with any quantisation that another file describes."""
    config = _replace_values(folder.object(CONFIG), _STORED_INFINITIES, _INFINITIES)
    if not config.get("quantization_config"):
        names = _quantization_files(folder)
        if names:
            config["quantization_config"] = folder.object(names[0])
    return config


def stored_config(config: dict[str, Any]) -> dict[str, Any]:
    """The JSON object to write, so that `read_config` gives `config` back."""
    return _replace_values(config, _INFINITIES, _STORED_INFINITIES)


def open_weights(folder: Folder, config: dict[str, Any]) -> Source:
    return open_entry_file(folder, _named_weights(folder, config) or weights_file(folder))


def find_shards(folder: Folder, config: dict[str, Any]) -> Shards | None:
    """The shards that `open_weights` would open, or None if the weights are in one file."""
    start = _named_weights(folder, config) or weights_file(folder)
    return Shards(folder, start) if start.endswith(".json") else None


def has_weights(folder: Folder) -> bool:
    return any(map(folder.has, _entry_files(folder)))


def own_files(folder: Folder) -> list[str]:
    """The config and the weights, each index before its shards."""
    entries = [name for name in _entry_files(folder) if folder.has(name)]
    shards = []
    for name in entries:
        if name.endswith(".json"):
            shards += _shard_files(folder, name)
    return [*entries, *shards, CONFIG, *_quantization_files(folder)]


def _shard_files(folder: Folder, index: str) -> list[str]:
    try:
        weight_map = listed_shards(folder, index)
    except CheckpointError:  # a damaged index names nothing
        return []
    return [file for file in weight_map.values() if file.endswith(_WEIGHT_SUFFIXES)]


def _quantization_files(folder: Folder) -> list[str]:
    return [name for name in _QUANTIZATION_FILES if folder.has(name) and _describes_weights(folder, name)]


def _describes_weights(folder: Folder, name: str) -> bool:
    try:
        return describes_weights(folder.object(name))
    except CheckpointError:  # a damaged file counts, so that a load reads it and reports the damage
        return True


def _replace_values(value: Any, old: tuple, new: tuple, depth: int = 0) -> Any:
    """A copy of a JSON value, with each of `old` replaced by its counterpart in `new`."""
    if isinstance(value, float | dict) and value in old:
        return new[old.index(value)]
    if depth == _MAX_DEPTH:
        return value
    if isinstance(value, dict):
        return {name: _replace_values(item, old, new, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_values(item, old, new, depth + 1) for item in value]
    return value


def _named_weights(folder: Folder, config: dict[str, Any]) -> str | None:
    """The file of weights that the config names, if it names one."""
    name = config.get("transformers_weights")
    return None if name is None else inside(name, folder.path / CONFIG)


def _entry_files(folder: Folder) -> list[str]:
    """The names of the files that a reader of weights might start from."""
    names: list[str] = list(WEIGHT_ENTRY_FILES)
    try:
        named = _named_weights(folder, folder.object(CONFIG))
    except CheckpointError:
        return names
    if named and named.removesuffix(".index.json").endswith(_WEIGHT_SUFFIXES):
        names.append(named)
    return names
