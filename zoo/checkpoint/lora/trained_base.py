"""What an adapter records of the base that it is trained on, and the checks against that record."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.folder import Files
from loaders.files.stored_file import parse_json
from loaders.formats import sentence_transformers
from loaders.formats.peft import Adapter, trained_base
from loaders.formats.peft.trained_base import weights_digest
from loaders.tensors.sources import Source
from zoo.checkpoint import config as settings
from zoo.checkpoint.config.reads import leaves


def is_unrecorded_run(adapter: Adapter) -> bool:
    """Whether `zoo train` saved it without a record, and so in a release that followed every config field."""
    return adapter.folder.has("train.json") and not adapter.folder.has(trained_base.FILE)


def require_same_weights(adapter: Adapter, stored: Source) -> None:
    """For a base that only the adapter names, and whose folder may have been written to since."""
    digest = adapter.trained_base.digest
    if digest and digest != weights_digest(stored):
        raise CheckpointError(
            f"the adapter in {adapter.folder.path} was trained on other weights than {adapter.config.base} "
            "has now; load the base that it is to go on, with adapter= or lora="
        )


def require_same_config(adapter: Adapter, fields: Mapping[str, Any]) -> None:
    """For a live adapter, which cannot change the config of the model that it joins."""
    changes = adapter.trained_base.config
    as_trained, as_loaded = (_set_fields(settings.with_changes(fields, given)) for given in (changes, None))
    if as_trained != as_loaded:
        raise ValueError(
            f"the adapter in {adapter.folder.path} was trained with config={changes!r:.200}; "
            "load the model with that too"
        )


def require_same_modules(adapter: Adapter, model_files: Files | None) -> None:
    """For a live adapter, whose vectors are pooled as the model's are."""
    for name, data in sentence_transformers.unnested_files(adapter.folder).items():
        if not (model_files and model_files.has(name) and _is_same(name, data, model_files.read(name))):
            raise ValueError(
                f"the adapter in {adapter.folder.path} has another {name} than the model, so it cannot be "
                "live; zoo.load(base, adapter=folder) merges it"
            )


def _set_fields(fields: Mapping[str, Any]) -> dict[Any, Any]:
    return {place: value for place, value in leaves(fields).items() if value is not None}


def _is_same(name: str, first: bytes, second: bytes) -> bool:
    """Files of settings may differ in their layout, and in the versions that they note."""
    if first == second or not name.endswith(".json"):
        return first == second
    documents = [parse_json(data, Path(name)) for data in (first, second)]
    for document in documents:
        if isinstance(document, dict):
            document.pop("__version__", None)
    return documents[0] == documents[1]
