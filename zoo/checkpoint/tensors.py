"""A checkpoint's tensors, split into those that the ranks load and those that only a save needs."""

import copy
import re
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, replace
from math import prod

from loaders.files.stored_file import StoredFile
from loaders.names import Inventory, unwrapped
from loaders.quantized import is_quantized, unpacked
from loaders.quantized.compressed_export import CompressedLayers
from loaders.quantized.rounding import rounded
from loaders.tensors.kv_scales import SCALE_NAME
from loaders.tensors.random_source import RandomSource
from loaders.tensors.sources import InMemory, Source
from loaders.tensors.views import Joined
from zoo.checkpoint import tasks
from zoo.checkpoint.lora.adaptation import Adaptation
from zoo.checkpoint.quantization import saved_schemes
from zoo.definition.blueprint import Blueprint

# Save-only tensors are copied into memory if they take no more than this in all.
_COPIED_BYTES = 2**26
_ROUNDED_BYTES = 2**22  # the limit with `quantize=`, where a copy means quantising the weights again


@dataclass(frozen=True)
class SaveOnlyTensors:
    """Tensors that the ranks do not hold, or not in their stored form, and the files that they come from."""

    source: Source
    files: list[StoredFile]
    compressed: CompressedLayers | None = None  # the part of `source` that `quantize=` has made
    unused: Collection[str] = ()  # the names of the tensors that the ranks hold in no form
    keeper: int = 0  # the rank that keeps them
    unopened: Source | None = None  # more tensors, whose shards are downloaded only if a save needs them

    def readable_names(self, out_of_reach: Container[str], held_keys: Container[str]) -> list[str]:
        """What a rank can read, if it lacks the tensors `out_of_reach` and holds parts of `held_keys`."""
        compressed = self.compressed

        def is_readable(name: str) -> bool:
            if compressed and name in compressed.tensors:
                return compressed.key_of(name) in held_keys
            return name not in out_of_reach

        return list(filter(is_readable, self.source.tensors))

    def kept_by(self, keeper: int, names: Iterable[str], unopened: Source | None) -> "SaveOnlyTensors":
        """The part `names`, for one of several ranks that divide the tensors between them."""
        source = Joined({name: (self.source, name) for name in names})
        unused = [name for name in self.unused if name in source.tensors]
        return replace(self, source=source, unused=unused, keeper=keeper, unopened=unopened)

    def secured(self, trains_whole: bool) -> Source:
        """The tensors, in a source that this process can still read when the folder is gone.

        Small ones are copied. Large ones would double a quantised model, so their files are kept open. A
        model that trains all its weights takes far more memory than its unused tensors, and must stay whole
        whatever happens to those files, so it always gets a copy of them.
        """
        opened = self._secured_opened(trains_whole)
        if self.unopened is None:
            return opened
        return Joined({name: (part, name) for part in (opened, self.unopened) for name in part.tensors})

    def _secured_opened(self, trains_whole: bool) -> Source:
        names = list(self.source.tensors)
        copy_limit = _ROUNDED_BYTES if self.compressed else _COPIED_BYTES
        if self._bytes(names) <= copy_limit:
            return self._copies(names)
        if not trains_whole and self._bytes(self.unused) > _COPIED_BYTES:
            return self._from_open_files()

        copies = self._copies(self.unused)
        if len(copies.tensors) == len(names):
            return copies
        from_files = self._from_open_files()
        return Joined({name: (copies if name in copies.tensors else from_files, name) for name in names})

    def _bytes(self, names: Iterable[str]) -> int:
        tensors = [self.source.tensors[name] for name in names]
        return sum(prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)

    def _copies(self, names: Iterable[str]) -> Source:
        return InMemory({name: self.source.read(name).clone() for name in names})

    def _from_open_files(self) -> Source:
        duplicate = copy.deepcopy(self)  # only the result then refers to the open files, which close with it
        for file in duplicate.files:
            file.hold()
        return duplicate.source


def split_tensors(
    stored: Source, blueprint: Blueprint, adaptation: Adaptation | None, seed: int, files: list[StoredFile]
) -> tuple[Source, SaveOnlyTensors]:
    """The tensors to load, under the model's keys and checked against it, and those that a save adds."""
    inventory = blueprint.inventory
    source = stored
    if blueprint.quantization:
        source = unpacked(source, blueprint.quantization, inventory)
    if adaptation:
        source = adaptation.merged(source, blueprint)
        stored = source  # a save writes the merged weights, and not the stored ones
    if blueprint.task.fresh:
        source = _with_fresh_head(source, blueprint, seed)
    unused_patterns = tasks.unused(blueprint.family, blueprint.task.name)
    loaded = inventory.match(source, unused_patterns)

    keeps_quantized = bool(blueprint.quantization) and adaptation is None
    names = _save_only_names(stored, loaded, blueprint, keeps_quantized)
    save_only = {unwrapped(name): (stored, name) for name in names}
    unused = [name for name in save_only if _matches_any(name, unused_patterns)]

    compressed = None
    if blueprint.rounds:
        loaded = rounded(loaded, blueprint.schemes, inventory)
        compressed = CompressedLayers(
            loaded, saved_schemes(blueprint), inventory, _names_by_key(stored, inventory)
        )
        save_only |= {name: (compressed, name) for name in compressed.tensors}
    return loaded, SaveOnlyTensors(Joined(save_only), files, compressed, unused)


def _save_only_names(
    stored: Source, loaded: Source, blueprint: Blueprint, keeps_quantized: bool
) -> list[str]:
    """The stored tensors that the model has no weight for, and if it `keeps_quantized`, their codes too."""
    family = blueprint.family
    inventory = blueprint.inventory
    not_saved = [SCALE_NAME.pattern]
    if blueprint.task.name == "value":  # it is saved without the heads of the model that it was made from
        not_saved.append(tasks.layer_pattern(family.head_key, *family.value_keys))

    names = []
    for name in stored.tensors:
        key = inventory.key(name)
        is_save_only = key is None or (keeps_quantized and is_quantized(loaded, key))
        if is_save_only and not inventory.ignores(name) and not _matches_any(name, not_saved):
            names.append(name)
    return names


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _names_by_key(stored: Source, inventory: Inventory) -> dict[str, str]:
    """The checkpoint's name for each of the model's keys."""
    names = {}
    for name in stored.tensors:
        if key := inventory.key(name):
            names[key] = unwrapped(name)
    return names


def _with_fresh_head(source: Source, blueprint: Blueprint, seed: int) -> Source:
    """`source` with a random value head in place of any stored one."""
    family = blueprint.family
    inventory = blueprint.inventory
    stored_head = re.compile(tasks.layer_pattern(*family.value_keys))
    tensors = {name: (source, name) for name in source.tensors if not stored_head.search(unwrapped(name))}

    # A head may have further layers, such as BERT's pooler. Those that are stored keep their values.
    stored_keys = set(map(inventory.key, tensors))
    random = RandomSource(inventory.usual_shapes, seed)
    for key in Inventory(blueprint.whole.head, family.naming).usual_shapes:
        if key not in stored_keys:
            tensors[key] = (random, key)
    return Joined(tensors)
