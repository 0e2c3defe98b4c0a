"""How the ranks write a model: each lists its parts, and all fill the files that rank 0 lays out."""

import re
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from loaders.errors import CheckpointError, listing
from loaders.files.folder import Folder, InMemoryFiles
from loaders.formats import transformers
from loaders.names import unwrapped
from loaders.saving.export import Export, saving_to
from loaders.saving.overwrite_checks import NewAdapter, NewModel, require_replaceable
from loaders.saving.parts import SavedPart, Snapshot
from loaders.saving.writing import JointWriter
from loaders.tensors.shards import UNOPENED
from loaders.tensors.sources import Source, Stored
from parallel.communicator import Communicator
from parallel.launch.faults import Fault
from parallel.placement import Region
from zoo.checkpoint import tasks
from zoo.definition.blueprint import Blueprint
from zoo.rank import models
from zoo.rank.held_weights import held_pieces
from zoo.rank.runtime import Runtime

if TYPE_CHECKING:  # a worker that only runs inference does not import training
    from zoo.rank.trainable import TrainableRuntime
    from zoo.training.optimizer_state import LocalState

_background_saves: WeakKeyDictionary[Runtime, Future[None]] = WeakKeyDictionary()  # each model's latest


class SourceLostError(CheckpointError):
    """A tensor that a save takes from the files of the loaded checkpoint can no longer be read."""


@dataclass
class Save:
    """What to write. *Save-only* tensors are those of the checkpoint that the model has not loaded."""

    key: int  # under which the ranks keep the model
    folder: Path
    shard_bytes: int
    dtype: torch.dtype
    names: Mapping[str, str]  # by the key of each tensor that the ranks hold, the name to store it under
    save_only_pattern: re.Pattern[str] | None  # matches the save-only tensors to write; None for all
    dequantizes: bool
    others: Mapping[str, Tensor]  # more tensors, to write as they are
    files: InMemoryFiles
    with_optimizer: bool
    waits: bool  # or else the save goes on in the background
    unseen_failure: Exception | None  # of the last save. Rank 0's is raised on all ranks, in place of saving
    precise: Collection[str] = ()  # the keys that stay in float32
    indices: Collection[str] = ()  # the keys that are stored as integers
    transposed: Collection[str] = ()  # the keys of stacks of experts that came with their matrices transposed
    is_adapter: bool = False
    base: Path | None = None  # the folder of an adapter's base
    overwrite: bool = False
    source_fault: str | None = None  # why save-only tensors are lost, if the save is to go on without those

    def fingerprint(self) -> tuple:
        """Rank 0's folder and files count, so launched ranks need agree on no more than this."""
        return self.names, str(self.dtype), self.with_optimizer, self.waits


@dataclass
class _Contents:
    """One rank's share of a save. Only rank 0 has the two lists of names, which cover all ranks."""

    weights: list[SavedPart]
    save_only: list[SavedPart]
    optimizer: "LocalState | None"
    save_only_names: list[str]
    lost_names: list[str]

    def take_snapshot(self) -> None:
        """The save-only tensors never change, so they need no copy."""
        snapshot = Snapshot()
        self.weights = snapshot.take(self.weights)
        if self.optimizer:
            self.optimizer.parts = snapshot.take(self.optimizer.parts)

    def release(self) -> None:
        """Free the snapshot, which the traceback of a failure would otherwise keep."""
        self.weights.clear()
        if self.optimizer:
            self.optimizer.parts.clear()


def write(runtime: Runtime, save: Save) -> None:
    """Every rank must call this at once. If writing fails, all of them raise."""
    world = runtime.mesh.world
    with world.together():
        if world.rank == 0 and save.unseen_failure:
            raise save.unseen_failure
    contents = _list_contents(runtime, save)
    if save.waits:
        _write_folder(runtime.blueprint, save, contents, world)
        return
    with world.together():
        if world.rank == 0:  # the job checks again, but a refusal should not wait for it
            with saving_to(save.folder):
                _check_folder(runtime.blueprint, save, contents.save_only_names)
        contents.take_snapshot()
    job = partial(_write_folder, runtime.blueprint, save, contents)
    _background_saves[runtime] = runtime.rank.background.start(job)


def background_save(runtime: Runtime) -> Future[None]:
    return _background_saves[runtime]


def background_outcome(runtime: Runtime) -> tuple[bool, BaseException | None]:
    """Whether the latest save in the background has ended, and its error. This does not communicate."""
    ending = background_save(runtime)
    if not ending.done():
        return False, None
    error = ending.exception()
    if isinstance(error, Fault):  # the other ranks may wait for this one for ever
        raise error
    return True, error


def _list_contents(runtime: Runtime, save: Save) -> _Contents:
    world = runtime.mesh.world
    optimizer = _optimizer_state(cast("TrainableRuntime", runtime)) if save.with_optimizer else None
    weights = list(_weight_parts(runtime, save))
    source = models.save_only_tensors(runtime.rank, save.key)
    with world.together():
        names, lost_names = _save_only_names(source, save)
        save_only = list(_save_only_parts(source, names, save))
    if world.rank == 0:
        weights += [
            SavedPart.of(Region.whole(name, value.shape), value) for name, value in save.others.items()
        ]
    all_names = list(chain.from_iterable(world.gather_objects(names)))
    all_lost_names = sorted(chain.from_iterable(world.gather_objects(lost_names)))
    return _Contents(weights, save_only, optimizer, all_names, all_lost_names)


def _optimizer_state(runtime: "TrainableRuntime") -> "LocalState":
    from zoo.training.optimizer_state import local_state

    assert runtime.trainer.optimizer is not None
    runtime.trainer.optimizer.require_sound()
    with runtime.mesh.world.together():
        return local_state(runtime.trainer)


def _write_folder(blueprint: Blueprint, save: Save, contents: _Contents, world: Communicator) -> None:
    export = None  # only rank 0 has one
    with ExitStack() as stack:
        stack.callback(contents.release)
        with world.together():
            if world.rank == 0:
                stack.enter_context(saving_to(save.folder))
                _check_folder(blueprint, save, contents.save_only_names)
                export = Export(save.folder, save.shard_bytes, save.with_optimizer, save.is_adapter)

        writer = JointWriter(world, export.files if export else None)
        contents.weights += contents.save_only
        order = [*save.names.values(), *contents.save_only_names]
        # PEFT stores the factor B for a stack of experts as one matrix.
        flattened = {name for key, name in save.names.items() if ".lora_B." in key}
        writer.write(contents.weights, export.weights if export else None, order, flattened)
        if contents.optimizer:
            contents.optimizer.write(writer, export.optimizer if export else None)

        with world.together(), stack:  # so the folder is unlocked before any rank returns
            if export:
                save.files.write(export.scratch)
                export.commit()
            if contents.lost_names:
                raise CheckpointError(
                    f"{save.source_fault}, so {save.folder} lacks {listing(contents.lost_names)}, which this "
                    "model had not loaded. All else is saved there, and loads with this model's options; "
                    "for any other use, add what it lacks from a copy of the checkpoint"
                )


def _weight_parts(runtime: Runtime, save: Save) -> Iterator[SavedPart]:
    # A whole model is saved with the adapter of `lora=` merged into it.
    for piece in held_pieces(runtime, merges_lora=not save.is_adapter):
        for form in piece.forms:
            if form.key in save.names:
                yield SavedPart(_stored_region(form, save), _stored_dtype(form.key, save), piece.read)


def _stored_region(form: Region, save: Save) -> Region:
    name = save.names[form.key]
    if form.key not in save.transposed:
        return replace(form, key=name)
    expert_count, outputs, inputs = form.stored_shape
    expert, rows, columns = form.box
    assert isinstance(expert, int), "a region is transposed as a whole, so it must be one matrix"
    return Region(name, (expert_count, inputs, outputs), (expert, columns, rows), not form.transposed)


def _stored_dtype(key: str, save: Save) -> torch.dtype:
    if key in save.indices:
        return torch.int64
    return torch.float32 if key in save.precise else save.dtype


def _save_only_parts(source: Source, names: Collection[str], save: Save) -> Iterator[SavedPart]:
    read = lru_cache(1)(partial(_read_save_only, source, save))  # a tensor is written block by block
    for name in names:
        stored = source.tensors[name]
        if stored == UNOPENED:
            stored = Stored.like(read(name))
        yield SavedPart(Region.whole(name, stored.shape), stored.dtype, partial(read, name))


def _save_only_names(source: Source, save: Save) -> tuple[list[str], list[str]]:
    """The names of the save-only tensors to write, and of those that are lost."""
    names = [
        name
        for name in source.tensors
        if save.save_only_pattern is None or save.save_only_pattern.search(name)
    ]
    # A tensor that was not loaded cannot be dequantised.
    quantized_names = []
    if save.dequantizes:
        quantized_names = [name for name in names if not source.tensors[name].is_plain]
    if save.source_fault is None:
        if quantized_names:
            raise _not_dequantizable_error(quantized_names[0])
        return names, []

    quantized_layers = set(map(_layer_of, quantized_names))
    lost = {name for name in names if _layer_of(name) in quantized_layers or not _is_readable(source, name)}
    return [name for name in names if name not in lost], sorted(lost)


def _not_dequantizable_error(name: str) -> ValueError:
    return ValueError(f"{name} is quantised and was not loaded, so it cannot be saved dequantised")


def _layer_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _is_readable(source: Source, name: str) -> bool:
    try:
        source.read(name)
    except OSError:
        return False
    return True


def _check_folder(blueprint: Blueprint, save: Save, save_only_names: Collection[str]) -> None:
    """Unless `overwrite` allows it, refuse to replace anything but the same kind of model or adapter."""
    folder = Folder(save.folder)
    new: NewAdapter | NewModel
    if save.is_adapter:
        shapes = blueprint.held_inventory.shapes
        sizes = {unwrapped(name): prod(shapes[key]) for key, name in save.names.items()}
        sizes |= {unwrapped(name): tensor.numel() for name, tensor in save.others.items()}
        new = NewAdapter(sizes, save.base)
        new.require_base_stays(folder)
    else:
        config = save.files.object(transformers.CONFIG)
        unused = tasks.unused(blueprint.family, blueprint.task.name)
        new = NewModel(config, blueprint.inventory, unused, set(save_only_names))
    if not save.overwrite:
        require_replaceable(folder, new, save.files, save.with_optimizer)


def _read_save_only(source: Source, save: Save, name: str) -> Tensor:
    try:
        tensor = source.read(name).clone()
    except OSError as error:
        lost = SourceLostError(str(error))
        if not save.waits:
            lost.add_note("a save with wait=True goes on without what that file held")
        raise lost from None
    if save.dequantizes and not Stored.like(tensor).is_plain:  # only now known, if its shard was unopened
        raise _not_dequantizable_error(name)
    return tensor
