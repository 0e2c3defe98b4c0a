"""The format of transformers: `config.json`, with safetensors or pickles, single or sharded."""

import math
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.folder import Folder
from loaders.files.stored_file import inside
from loaders.quantized import describes_weights
from loaders.tensors.sources import WEIGHT_FILES, Source, listed_shards, open_start, weights_file

CONFIG = "config.json"
VERSION_FIELD = "zoo_save_version"  # in the config of a folder that zoo saved
VERSION = 2  # since which a field that transformers ignores counts only if `zoo_follows` lists it
_OLDER_QUANTIZATION = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_SUFFIXES = (".safetensors", ".bin")
_INFINITIES = (math.inf, -math.inf)
_STORED_INFINITIES = ({"__float__": "Infinity"}, {"__float__": "-Infinity"})  # JSON has no such numbers
_DEEPEST = 8  # of a config's nested sections and lists


def detect(folder: Folder) -> bool:
    return folder.has(CONFIG)


def read_config(folder: Folder, config_only: bool = False) -> dict[str, Any]:
    config = _replaced(folder.object(CONFIG), _STORED_INFINITIES, _INFINITIES)
    if not config.get("quantization_config") and (names := _quantization_files(folder)):
        config["quantization_config"] = folder.object(names[0])
    return config


def stored_config(config: dict[str, Any]) -> dict[str, Any]:
    """What `read_config` reads as `config`."""
    return _replaced(config, _INFINITIES, _STORED_INFINITIES)


def open_weights(folder: Folder, config: dict[str, Any]) -> Source:
    return open_start(folder, _named_weights(folder, config) or weights_file(folder))


def has_weights(folder: Folder) -> bool:
    return any(map(folder.has, _starts(folder)))


def is_unversioned_save(folder: Folder) -> bool:
    """Whether zoo wrote it while a save still left an adapter's files in place. It spells the dtype twice."""
    config = folder.object(CONFIG)
    return {"dtype", "torch_dtype"} <= config.keys() and VERSION_FIELD not in config


def own_files(folder: Folder) -> list[str]:
    """The config and the weights, each index before its shards."""
    names = [name for name in _starts(folder) if folder.has(name)]
    for index in [name for name in names if name.endswith(".json")]:
        try:
            names += [name for name in listed_shards(folder, index).values() if name.endswith(_SUFFIXES)]
        except CheckpointError:  # a damaged index names nothing
            continue
    return [*names, CONFIG, *_quantization_files(folder)]


def _quantization_files(folder: Folder) -> list[str]:
    """Those in which older tools say how the weights are quantised."""
    return [name for name in _OLDER_QUANTIZATION if folder.has(name) and _describes_weights(folder, name)]


def _describes_weights(folder: Folder, name: str) -> bool:
    try:
        return describes_weights(folder.object(name))
    except CheckpointError:  # a load then names the damage
        return True


def _replaced(value: Any, old: tuple, new: tuple, depth: int = 0) -> Any:
    if isinstance(value, float | dict) and value in old:
        return new[old.index(value)]
    if depth == _DEEPEST or not isinstance(value, dict | list | tuple):
        return value
    if isinstance(value, dict):
        return {name: _replaced(each, old, new, depth + 1) for name, each in value.items()}
    return [_replaced(each, old, new, depth + 1) for each in value]


def _named_weights(folder: Folder, config: dict[str, Any]) -> str | None:
    name = config.get("transformers_weights")
    return None if name is None else inside(name, folder.path / CONFIG)


def _starts(folder: Folder) -> list[str]:
    """The files that a reader might start from."""
    usual = [f"{name}{ending}" for name in WEIGHT_FILES for ending in ("", ".index.json")]
    try:
        named = _named_weights(folder, folder.object(CONFIG))
    except CheckpointError:
        return usual
    return [*usual, named] if named and named.removesuffix(".index.json").endswith(_SUFFIXES) else usual
