"""Checks a base model against what an adapter recorded of the base that it was trained on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.folder import Files
from loaders.files.json_files import parse_json
from loaders.formats import sentence_transformers
from loaders.formats.peft import Adapter, trained_base
from zoo.checkpoint.config.overrides import with_overrides
from zoo.checkpoint.config.paths import ConfigDict, FieldPath, leaves

# What `zoo train` writes beside an adapter.
_RUN_SETTINGS = "train.json"
_RUN_LOG = "losses.jsonl"


def is_unrecorded_run(adapter: Adapter) -> bool:
    """Whether `zoo train` saved the adapter with no record of its base. Such a run followed every field."""
    folder = adapter.folder
    # Another tool's train.json may be a large data set, so it is read only if the log is there too.
    if folder.has(trained_base.FILE) or not (folder.has(_RUN_SETTINGS) and folder.has(_RUN_LOG)):
        return False
    try:
        return "data_digest" in folder.object(_RUN_SETTINGS)
    except CheckpointError:  # it holds no JSON object, so it is not zoo's
        return False


def require_same_weights(adapter: Adapter, base_digest: Callable[[], str]) -> None:
    """Refuse a base that only the adapter names, if its folder has been given other weights since."""
    digest = adapter.trained_base.digest
    if digest and digest != base_digest():
        raise CheckpointError(
            f"the adapter in {adapter.folder.path} was trained on other weights than {adapter.config.base} "
            "has now; load the base that it is to go on, with adapter= or lora="
        )


def require_same_config(adapter: Adapter, fields: ConfigDict) -> None:
    """Refuse to add an adapter to a running model whose config, `fields`, it would have to change."""
    overrides = adapter.trained_base.config
    if _set_fields(with_overrides(fields, overrides)) != _set_fields(fields):
        raise ValueError(
            f"the adapter in {adapter.folder.path} was trained with config={overrides!r:.200}; "
            "load the model with that too"
        )


def require_same_modules(adapter: Adapter, model_files: Files | None) -> None:
    """Refuse to add an adapter to a running model whose sentence-transformers modules are not its own."""
    for name, data in sentence_transformers.unnested_files(adapter.folder).items():
        if model_files and model_files.has(name) and _is_same_file(name, data, model_files.read(name)):
            continue
        raise ValueError(
            f"the adapter in {adapter.folder.path} has another {name} than the model, so it cannot be "
            "live; zoo.load(base, adapter=folder) merges it"
        )


def _set_fields(fields: ConfigDict) -> dict[FieldPath, Any]:
    return {path: value for path, value in leaves(fields).items() if value is not None}


def _is_same_file(name: str, first: bytes, second: bytes) -> bool:
    """Two JSON files may differ in their formatting, and in the library versions that they note."""
    if first == second:
        return True
    return name.endswith(".json") and _without_versions(name, first) == _without_versions(name, second)


def _without_versions(name: str, data: bytes) -> Any:
    document = parse_json(data, Path(name))
    if isinstance(document, dict):
        document.pop("__version__", None)
    return document
