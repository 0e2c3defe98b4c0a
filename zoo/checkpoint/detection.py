"""Which family and which format a name or a folder has."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from loaders.errors import CheckpointError, listing
from loaders.files.folder import Folder
from loaders.formats import gguf, meta, transformers
from zoo.definition.family import Family
from zoo.models import registry

_ALSO_ON_THE_HUB = ("gpt2",)  # registered names that are also the id of a checkpoint on the Hub
_FORMATS = (gguf, transformers, meta)  # the first that detects a folder reads it


def named_family(arch: str, weights: Any, config: Any) -> type[Family] | None:
    """The family that `arch` names, or None if it names a checkpoint."""
    family_class = None if os.path.isdir(arch) else registry.find(arch)
    if weights is not None and family_class is None:
        raise ValueError(f"with weights=, {arch!r} must be a registered name. {registry.nearest(arch)}")
    if arch in _ALSO_ON_THE_HUB and weights is None and config is None:
        return None
    return family_class


def require_known_version(fields: Mapping[str, Any], folder: Path | None) -> None:
    """Refuse a folder that a later zoo saved in a format which this one does not know."""
    version = fields.get(transformers.VERSION_FIELD, transformers.VERSION)
    if version not in range(1, transformers.VERSION + 1):
        raise CheckpointError(
            f"{folder} has {transformers.VERSION_FIELD} {version!r}, "
            f"but this zoo reads up to version {transformers.VERSION}"
        )


def format_of(folder: Folder) -> ModuleType:
    """The module of `loaders.formats` that reads the model in `folder`."""
    for checkpoint_format in _FORMATS:
        if checkpoint_format.detect(folder):
            return checkpoint_format
    gguf_files = folder.glob("*.gguf")
    advice = f"; gguf_file= names one of {listing(gguf_files)}" if gguf_files else ""
    raise CheckpointError(f"{folder.path} has no {transformers.CONFIG} or {meta.CONFIG}{advice}")


def configured_family(fields: Mapping[str, Any], forced: str | None, folder: Path | None) -> type[Family]:
    """The family that a config names, unless another name is `forced` on it."""
    names = [forced] if forced else _names_in(fields)
    if not names:
        raise CheckpointError(f"the config in {folder} names no architectures and no model_type")
    if family_class := registry.find(*names):
        return family_class
    raise ValueError(f"the architecture {names[0]!r} is not registered. {registry.nearest(names[0], fields)}")


def _names_in(fields: Mapping[str, Any]) -> list[str]:
    """The config's `architectures`, and then its `model_type`."""
    architectures = fields.get("architectures")
    if not isinstance(architectures, list):
        architectures = []
    return [name for name in (*architectures, fields.get("model_type")) if isinstance(name, str)]
