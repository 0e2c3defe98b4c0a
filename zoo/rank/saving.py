"""How the ranks write a model. The first replica gathers one tensor at a time, and rank 0 writes it."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from loaders.errors import CheckpointError, listing
from loaders.files.folder import Folder, InMemoryFiles
from loaders.formats import transformers
from loaders.names import unwrapped
from loaders.saving.export import Export, saving_to
from loaders.saving.overwrite_checks import NewAdapter, NewModel, require_replaceable
from loaders.tensors.load import Gatherer
from loaders.tensors.sources import Source, Stored
from parallel.communicator import Communicator
from zoo.checkpoint import tasks
from zoo.rank import models
from zoo.rank.runtime import Runtime


class SourceLostError(CheckpointError):
    """A tensor that a save takes from the files of the loaded checkpoint can no longer be read."""


@dataclass
class Save:
    """What to write. *Save-only* tensors are those of the checkpoint that the model has not loaded."""

    key: int  # under which the ranks keep the model
    folder: Path
    shard_bytes: int
    dtype: torch.dtype
    gathered: Mapping[str, str]  # by the key of each tensor that the ranks hold, the name to store it under
    save_only_pattern: re.Pattern[str] | None  # matches the save-only tensors to write; None for all
    dequantizes: bool
    others: Mapping[str, Tensor]  # more tensors, to write as they are
    files: InMemoryFiles
    extra_files: InMemoryFiles  # the program's, which are no part of the model
    write_optimizer: Callable[[Runtime, Path], None] | None
    precise: Collection[str] = ()  # the keys that stay in float32
    indices: Collection[str] = ()  # the keys that are stored as integers
    transposed: Collection[str] = ()  # the keys of stacks of experts that came with their matrices transposed
    is_adapter: bool = False
    base: Path | None = None  # the folder of an adapter's base
    overwrite: bool = False
    source_fault: str | None = None  # why save-only tensors are lost, if the save is to go on without those

    def fingerprint(self) -> tuple:
        """Only rank 0 writes files, so launched ranks need agree on no more than this."""
        return self.gathered, self.write_optimizer


def write(runtime: Runtime, save: Save) -> None:
    """Every rank must call this at once. If writing fails, all of them raise."""
    world = runtime.mesh.world
    source = models.save_only_tensors(runtime.rank, save.key)
    with world.together():
        own_names, own_lost_names = _save_only_names(source, save)
    names_by_rank = world.all_gather_objects(own_names)
    lost_names = sorted(chain.from_iterable(world.gather_objects(own_lost_names)))

    export = None  # only rank 0 has one
    with ExitStack() as stack:
        with world.together():
            if world.rank == 0:
                stack.enter_context(saving_to(save.folder))
                _check_folder(runtime, save, list(chain.from_iterable(names_by_rank)))
                with_optimizer = save.write_optimizer is not None
                export = Export(save.folder, save.shard_bytes, with_optimizer, save.is_adapter)

        _write_weights(runtime, save, export)
        if save.write_optimizer:
            save.write_optimizer(runtime, export.optimizer if export else save.folder)
        for keeper in range(1, world.size):
            for name in names_by_rank[keeper]:
                _write_from_keeper(world, keeper, name, source, save, export)

        with world.together():
            if export:
                _write_rest_and_commit(export, save, source, own_names)
                if lost_names:
                    raise CheckpointError(
                        f"{save.source_fault}, so {save.folder} lacks {listing(lost_names)}, which this "
                        "model had not loaded. All else is saved there, and loads with this model's options; "
                        "for any other use, add what it lacks from a copy of the checkpoint"
                    )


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


def _check_folder(runtime: Runtime, save: Save, save_only_names: Collection[str]) -> None:
    """Unless `overwrite` allows it, refuse to replace anything but the same kind of model or adapter."""
    folder = Folder(save.folder)
    blueprint = runtime.blueprint
    new: NewAdapter | NewModel
    if save.is_adapter:
        shapes = blueprint.held_inventory.shapes
        sizes = {unwrapped(name): prod(shapes[key]) for key, name in save.gathered.items()}
        sizes |= {unwrapped(name): tensor.numel() for name, tensor in save.others.items()}
        new = NewAdapter(sizes, save.base)
        new.require_base_stays(folder)
    else:
        config = save.files.object(transformers.CONFIG)
        unused = tasks.unused(blueprint.family, blueprint.task.name)
        new = NewModel(config, blueprint.inventory, unused, set(save_only_names))
    if not save.overwrite:
        require_replaceable(folder, new, save.files, with_optimizer=save.write_optimizer is not None)


def _write_weights(runtime: Runtime, save: Save, export: Export | None) -> None:
    mesh = runtime.mesh
    # A whole model is saved with the adapter of `lora=` merged into it.
    lora_change = None if save.is_adapter else runtime.lora_change
    # The folders of launched ranks may list the same tensors in different orders.
    names_by_key = mesh.world.broadcast(dict(save.gathered))
    with runtime.weights() as module:
        gatherer = Gatherer(module, mesh.replica, lora_change)
        for key, name in names_by_key.items():
            tensor = gatherer.gather(key) if mesh.copies.rank == 0 else None
            # Waiting for rank 0 here also keeps the other ranks from sending faster than the disk takes.
            with mesh.world.together():
                if export and tensor is not None:
                    tensor = _stored_form(tensor, key, save)  # this frees the gathered one before the write
                    export.weights.add(name, tensor)


def _stored_form(tensor: Tensor, key: str, save: Save) -> Tensor:
    if key in save.indices:
        tensor = tensor.long()
    else:
        dtype = torch.float32 if key in save.precise else save.dtype
        tensor = _cast(tensor, dtype, name=save.gathered[key])
    if ".lora_B." in key:
        tensor = tensor.flatten(1)  # PEFT stores the factor for a stack of experts as one matrix
    return tensor.mT if key in save.transposed else tensor


def _cast(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    cast = tensor.to(dtype)
    if cast is not tensor and cast.isinf().any() and not tensor.isinf().any():
        raise ValueError(f"{name} has values too large for {dtype}")
    return cast


def _write_from_keeper(
    world: Communicator, keeper: int, name: str, source: Source, save: Save, export: Export | None
) -> None:
    """Write a save-only tensor whose shard rank 0 lacks. The rank `keeper` has it in its `source`."""
    with world.together():
        tensor = _read_save_only(source, name, save) if world.rank == keeper else None
    if world.rank == keeper:
        world.post(tensor, 0)
    if world.rank == 0:
        tensor = world.fetch(keeper)
    with world.together():
        if export and tensor is not None:
            export.weights.add(name, tensor)


def _read_save_only(source: Source, name: str, save: Save) -> Tensor:
    try:
        tensor = source.read(name).clone()
    except OSError as error:
        raise SourceLostError(str(error)) from None
    if save.dequantizes and not Stored.like(tensor).is_plain:  # only now known, if its shard was unopened
        raise _not_dequantizable_error(name)
    return tensor


def _write_rest_and_commit(
    export: Export, save: Save, source: Source, save_only_names: Collection[str]
) -> None:
    for name in save_only_names:
        export.weights.add(name, _read_save_only(source, name, save))
    for name, tensor in save.others.items():
        export.weights.add(name, tensor.clone())
    save.files.write(export.scratch)
    save.extra_files.write(export.scratch)
    export.commit()
