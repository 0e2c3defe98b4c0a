"""A checkpoint's tensors, divided into those that the ranks load and those that only a save needs."""

import copy
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import prod

from loaders.files.stored_file import StoredFile
from loaders.names import Inventory, unwrapped
from loaders.quantized import is_quantized, unpacked
from loaders.quantized.rounding import rounded
from loaders.quantized.writing import CompressedLayers
from loaders.tensors.kv_scales import SCALE_NAME
from loaders.tensors.sources import InMemory, Joined, RandomSource, Source
from zoo.checkpoint import tasks
from zoo.checkpoint.lora.adaptation import Adaptation
from zoo.checkpoint.quantization import saved_schemes
from zoo.definition.blueprint import Blueprint

_COPIED_BYTES = 2**26
_ROUNDED_BYTES = 2**22  # a copy of these costs quantising them again


@dataclass(frozen=True)
class SaveOnlyTensors:
    """Tensors that the ranks do not hold, or not in their stored form, and the files that they come from."""

    source: Source
    files: list[StoredFile]
    compressed: CompressedLayers | None = None  # the part of `source` that `quantize=` has made
    unused: Collection[str] = ()  # the names of those that the ranks hold in no form

    def secured(self, trains_whole: bool) -> Source:
        """The tensors, readable by this process when the folder is gone.

        Small ones are copied. Large ones would double a quantised model, so their files are kept open. A
        model that trains all its weights takes far more memory than the unused tensors, and must stay whole
        whatever happens to those files, so it always gets a copy.
        """
        names = list(self.source.tensors)
        if self._bytes(names) <= (_ROUNDED_BYTES if self.compressed else _COPIED_BYTES):
            return self._copies(names)
        if not trains_whole and self._bytes(self.unused) > _COPIED_BYTES:
            return self._kept_open()
        copies = self._copies(self.unused)
        if len(copies.tensors) == len(names):
            return copies
        kept = self._kept_open()
        return Joined({name: (copies if name in copies.tensors else kept, name) for name in names})

    def _bytes(self, names: Iterable[str]) -> int:
        tensors = (self.source.tensors[name] for name in names)
        return sum(prod(stored.shape) * stored.dtype.itemsize for stored in tensors)

    def _copies(self, names: Iterable[str]) -> Source:
        return InMemory({name: self.source.read(name).clone() for name in names})

    def _kept_open(self) -> Source:
        own = copy.deepcopy(self)  # so that the files close with the result
        for file in own.files:
            file.hold()
        return own.source


def divided(
    stored: Source, blueprint: Blueprint, adaptation: Adaptation | None, seed: int, files: list[StoredFile]
) -> tuple[Source, SaveOnlyTensors]:
    """The tensors to load, under the model's keys and checked against it, and those to carry."""
    family, inventory, task = blueprint.family, blueprint.inventory, blueprint.task
    source = unpacked(stored, blueprint.quantization, inventory) if blueprint.quantization else stored
    if adaptation:
        source = stored = adaptation.merged(source, blueprint)
    if task.fresh:
        source = _with_fresh_head(source, blueprint, seed)
    unused = tasks.unused(family, task.name)
    loaded = inventory.match(source, unused)
    # A value model is saved as one, without the heads of the model that it was made from.
    dropped = tasks.under(family.head_key, *family.value_keys) if task.name == "value" else "(?!)"
    carried = {
        unwrapped(name): (stored, name)
        for name in stored.tensors
        if (key := inventory.key(name)) is None
        or (blueprint.quantization and not adaptation and is_quantized(loaded, key))
        if not (inventory.ignores(name) or SCALE_NAME.search(name) or re.search(dropped, name))
    }
    unbuilt = [name for name in carried if any(re.search(pattern, name) for pattern in unused)]
    if not blueprint.rounds:
        return loaded, SaveOnlyTensors(Joined(carried), files, unused=unbuilt)
    loaded = rounded(loaded, blueprint.schemes, inventory)
    names = {key: unwrapped(name) for name in stored.tensors if (key := inventory.key(name))}
    layers = CompressedLayers(loaded, saved_schemes(blueprint), inventory, names)
    packed = {name: (layers, name) for name in layers.tensors}
    return loaded, SaveOnlyTensors(Joined(carried | packed), files, layers, unbuilt)


def _with_fresh_head(source: Source, blueprint: Blueprint, seed: int) -> Source:
    inventory, family = blueprint.inventory, blueprint.family
    random, old = RandomSource(inventory.usual_shapes, seed), re.compile(tasks.under(*family.value_keys))
    kept = {name: (source, name) for name in source.tensors if not old.search(unwrapped(name))}
    head, present = Inventory(blueprint.whole.head, family.naming), set(map(inventory.key, kept))
    return Joined(kept | {key: (random, key) for key in head.usual_shapes if key not in present})
