"""What a save may take the place of: a model, an adapter or an optimizer's state that is like its own."""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.folder import Files, Folder
from loaders.formats import meta, peft, sentence_transformers, transformers
from loaders.names import Inventory, listing, unwrapped
from loaders.quantized import unpacked
from loaders.saving import ownership
from loaders.tensors.kv_scales import SCALE_NAME
from loaders.tensors.sources import Source, open_file, open_start


@dataclass(frozen=True)
class NewModel:
    """A whole model that is about to be saved."""

    config: Mapping[str, Any]
    inventory: Inventory
    unused: Collection[str]  # patterns for the tensors that the model builds no weight for
    carried: Collection[str]  # the names of those that are saved all the same

    def unlike(self, folder: Folder) -> str | None:
        """What the folder holds that this model is not the like of, if anything."""
        for place in ownership.model_places(folder):
            if peft.detect(place):
                return "an adapter"
            if transformers.detect(place) and (other := self._other_kind(transformers.read_config(place))):
                return other
            for config, stored in _whole_models(place):
                if other := self._other_kind(config) or self._other_size(config, stored):
                    return other
        if ownership.saved_weights(folder) and not ownership.weight_starts(folder):
            return "shards of weights that no index lists"
        return None

    def _other_kind(self, config: Mapping[str, Any]) -> str | None:
        for field in ("architectures", "model_type"):
            if config.get(field) and config[field] != self.config[field]:
                return f"a model whose config has {field} {config[field]!r:.80}, not {self.config[field]!r}"
        return None

    def _other_size(self, config: Mapping[str, Any], stored: Source) -> str | None:
        quantization = config.get("quantization_config") or None
        if quantization != self.config.get("quantization_config"):
            return "a model that is quantised in another way" if quantization else "an unquantised model"
        if extra := [name for name in stored.tensors if self._would_lose(name)]:
            return f"a model with {listing(extra, 3)}, which this one lacks"
        if quantization:
            with warnings.catch_warnings(action="ignore"):  # they speak of running it
                stored = unpacked(stored, quantization, self.inventory)
        try:
            self.inventory.match(stored, self.unused)
        except CheckpointError as difference:
            return f"a model of another size (for this model's config, {difference})"
        return None

    def _would_lose(self, name: str) -> bool:
        name = unwrapped(name)
        if name in self.carried or not any(re.search(pattern, name) for pattern in self.unused):
            return False
        return not (self.inventory.key(name) or self.inventory.ignores(name) or SCALE_NAME.search(name))


@dataclass(frozen=True)
class NewAdapter:
    """An adapter that is about to be saved."""

    sizes: Mapping[str, int]  # how many values each tensor has, by its name without PEFT's prefix
    base: Path | None

    def unlike(self, folder: Folder) -> str | None:
        """What the folder holds that this adapter is not the like of, if anything."""
        if _has_whole_model(folder):
            return "a whole model"
        for place in ownership.model_places(folder):
            for file in filter(place.has, ownership.ADAPTER_WEIGHTS):
                tensors = open_file(place, file).tensors
                sizes = {unwrapped(name): prod(stored.shape) for name, stored in tensors.items()}
                if differing := sorted({name for name, _ in sizes.items() ^ self.sizes.items()}):
                    return f"an adapter of another size, which differs in {listing(differing, 3)}"
        return None

    def require_base_stays(self, folder: Folder) -> None:
        places = [place.path.resolve() for place in ownership.model_places(folder)]
        if self.base and self.base.resolve() in places and _has_whole_model(folder):
            raise ValueError(
                f"{folder.path} holds a whole model, the base that this adapter needs; "
                "name another folder, or pass merge=True"
            )


def require_like(folder: Folder, new: NewModel | NewAdapter, files: Files, with_optimizer: bool) -> None:
    """Refuse a save that would delete something without putting its like in its place."""
    try:
        other = _foreign_config(folder, new) or new.unlike(folder) or _lost_modules(folder, files)
    except CheckpointError as error:
        other = f"a model that cannot be read ({error})"
    if other:
        raise ValueError(
            f"{folder.path} holds {other}, and this save would delete it; "
            "name another folder, or pass overwrite=True"
        )
    if ownership.optimizer_states(folder) and not with_optimizer:
        raise ValueError(
            f"{folder.path} holds an optimizer's state, and this save would delete it; "
            "pass optimizer=, name another folder, or pass overwrite=True"
        )


def _foreign_config(folder: Folder, new: NewModel | NewAdapter) -> str | None:
    """Other programs call their settings `config.json` too."""
    if not transformers.detect(folder) or ownership.weight_starts(folder):
        return None
    if isinstance(new, NewAdapter) and transformers.CONFIG not in ownership.model_files(folder):
        return None
    if folder.object(transformers.CONFIG).keys() & {"architectures", "model_type"}:
        return None
    return f"a {transformers.CONFIG} that is no model's"


def _lost_modules(folder: Folder, files: Files) -> str | None:
    has_modules = sentence_transformers.MODULES in ownership.model_files(folder)
    if has_modules and not sentence_transformers.detect(files):
        return "a model with the modules of sentence-transformers"
    return None


def _has_whole_model(folder: Folder) -> bool:
    places = ownership.model_places(folder)
    has_start = any(ownership.weight_starts(place) or meta.own_files(place) for place in places)
    return has_start or bool(ownership.saved_weights(folder))


def _whole_models(folder: Folder) -> Iterator[tuple[dict[str, Any], Source]]:
    """The config and the tensors of the model in each format that the folder has."""
    config = transformers.read_config(folder)
    for start in ownership.weight_starts(folder):
        yield config, open_start(folder, start)
    if meta.own_files(folder):
        config = meta.read_config(folder)
        yield config, meta.open_weights(folder, config)
