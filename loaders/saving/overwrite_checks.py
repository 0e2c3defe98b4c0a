"""The checks that keep a save from deleting something other than an earlier version of what it saves.

Without `overwrite=True`, a model replaces only a model of the same kind and size, an adapter only an adapter
of the same size, and an optimizer's state goes only if another takes its place.
"""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from loaders.errors import CheckpointError, listing
from loaders.files.folder import Files, Folder
from loaders.formats import meta, peft, sentence_transformers, transformers
from loaders.names import Inventory, unwrapped
from loaders.quantized import unpacked
from loaders.saving.model_files import (
    model_files,
    model_folders,
    optimizer_states,
    saved_weights,
    weight_entry_files,
)
from loaders.tensors.files import open_file
from loaders.tensors.folders import open_entry_file
from loaders.tensors.kv_scales import SCALE_NAME
from loaders.tensors.sources import Source

_KIND_FIELDS = ("architectures", "model_type")  # of a config


@dataclass(frozen=True)
class NewModel:
    """A whole model that is about to be saved."""

    config: Mapping[str, Any]
    inventory: Inventory
    unused: Collection[str]  # patterns for the tensors that the model builds no weight for
    copied: Collection[str]  # the names of those unused tensors that the save copies all the same

    def conflict_in(self, folder: Folder) -> str | None:
        """A phrase for what the folder holds that this model may not replace, if anything."""
        for model_folder in model_folders(folder):
            if peft.detect(model_folder):
                return "an adapter"
            if transformers.detect(model_folder):
                conflict = self._kind_conflict(transformers.read_config(model_folder))
                if conflict:
                    return conflict
            for config, tensors in _whole_models(model_folder):
                conflict = self._kind_conflict(config) or self._tensor_conflict(config, tensors)
                if conflict:
                    return conflict
        if saved_weights(folder) and not weight_entry_files(folder):
            return "shards of weights that no index lists"
        return None

    def _kind_conflict(self, config: Mapping[str, Any]) -> str | None:
        for field in _KIND_FIELDS:
            if config.get(field) and config[field] != self.config[field]:
                return f"a model whose config has {field} {config[field]!r:.80}, not {self.config[field]!r}"
        return None

    def _tensor_conflict(self, config: Mapping[str, Any], stored: Source) -> str | None:
        quantization = config.get("quantization_config") or None
        if quantization != self.config.get("quantization_config"):
            return "a model that is quantised in another way" if quantization else "an unquantised model"
        lost = [name for name in stored.tensors if self._would_lose(name)]
        if lost:
            return f"a model with {listing(lost, 3)}, which this one lacks"
        if quantization:
            with warnings.catch_warnings(action="ignore"):  # the warnings are about running the model
                stored = unpacked(stored, quantization, self.inventory)
        try:
            self.inventory.match(stored, self.unused)
        except CheckpointError as difference:
            return f"a model of another size (for this model's config, {difference})"
        return None

    def _would_lose(self, name: str) -> bool:
        """Whether `name` is a weight that this model neither builds nor copies, such as a tower's."""
        name = unwrapped(name)
        is_unused = any(re.search(pattern, name) for pattern in self.unused)
        if name in self.copied or not is_unused:
            return False
        return not (self.inventory.key(name) or self.inventory.ignores(name) or SCALE_NAME.search(name))


@dataclass(frozen=True)
class NewAdapter:
    """An adapter that is about to be saved."""

    sizes: Mapping[str, int]  # how many values each tensor has, by its name without PEFT's prefix
    base: Path | None

    def conflict_in(self, folder: Folder) -> str | None:
        """A phrase for what the folder holds that this adapter may not replace, if anything."""
        if _has_whole_model(folder):
            return "a whole model"
        for model_folder in model_folders(folder):
            for file in filter(model_folder.has, peft.WEIGHT_FILES):
                tensors = open_file(model_folder, file).tensors
                sizes = {unwrapped(name): prod(stored.shape) for name, stored in tensors.items()}
                differing = sorted({name for name, _ in sizes.items() ^ self.sizes.items()})
                if differing:
                    return f"an adapter of another size, which differs in {listing(differing, 3)}"
        return None

    def require_base_stays(self, folder: Folder) -> None:
        """Refuse to save the adapter over its own base, which not even `overwrite=True` allows."""
        paths = [model_folder.path.resolve() for model_folder in model_folders(folder)]
        if self.base and self.base.resolve() in paths and _has_whole_model(folder):
            raise ValueError(
                f"{folder.path} holds a whole model, the base that this adapter needs; "
                "name another folder, or pass merge=True"
            )


def require_replaceable(
    folder: Folder, new: NewModel | NewAdapter, files: Files, with_optimizer: bool
) -> None:
    """Refuse a save that would delete something without putting its like in its place.

    `files` are those that the save writes beside the weights.
    """
    try:
        conflict = _config_conflict(folder, new) or new.conflict_in(folder) or _module_conflict(folder, files)
    except CheckpointError as error:
        conflict = f"a model that cannot be read ({error})"
    if conflict:
        raise ValueError(
            f"{folder.path} holds {conflict}, and this save would delete it; "
            "name another folder, or pass overwrite=True"
        )
    if optimizer_states(folder) and not with_optimizer:
        raise ValueError(
            f"{folder.path} holds an optimizer's state, and this save would delete it; "
            "pass optimizer=, name another folder, or pass overwrite=True"
        )


def _config_conflict(folder: Folder, new: NewModel | NewAdapter) -> str | None:
    """Other programs call their settings `config.json` too, and a save must not replace such a file."""
    if not transformers.detect(folder) or weight_entry_files(folder):
        return None
    if isinstance(new, NewAdapter) and transformers.CONFIG not in model_files(folder):
        return None  # the save neither writes nor deletes the file
    if folder.object(transformers.CONFIG).keys() & _KIND_FIELDS:
        return None
    return f"a {transformers.CONFIG} that is no model's"


def _module_conflict(folder: Folder, new_files: Files) -> str | None:
    has_modules = sentence_transformers.MODULES in model_files(folder)
    if has_modules and not sentence_transformers.detect(new_files):
        return "a model with the modules of sentence-transformers"
    return None


def _has_whole_model(folder: Folder) -> bool:
    for model_folder in model_folders(folder):
        if weight_entry_files(model_folder) or meta.own_files(model_folder):
            return True
    return bool(saved_weights(folder))


def _whole_models(folder: Folder) -> Iterator[tuple[dict[str, Any], Source]]:
    """The config and the tensors of the model in each format that the folder has."""
    config = transformers.read_config(folder)
    for entry_file in weight_entry_files(folder):
        yield config, open_entry_file(folder, entry_file)
    if meta.own_files(folder):
        config = meta.read_config(folder)
        yield config, meta.open_weights(folder, config)
