"""How the ranks write a model."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.folder import Folder, HeldFiles
from loaders.formats import transformers
from loaders.names import listing, unwrapped
from loaders.saving.export import Export, saving_to
from loaders.saving.likeness import NewAdapter, NewModel, require_like
from loaders.tensors.load import Gatherer
from loaders.tensors.sources import Source
from zoo.checkpoint import tasks
from zoo.rank import models
from zoo.rank.runtime import Runtime


class SourceLostError(CheckpointError):
    """A tensor that a save takes from the files of the loaded checkpoint can no longer be read."""


@dataclass
class Save:
    key: int  # of the model
    folder: Path
    shard_bytes: int
    dtype: torch.dtype
    gathered: Mapping[str, str]  # the name for each key that the ranks hold
    carried: re.Pattern[str] | None  # which of the carried tensors to write, if not all
    dequantizes: bool
    others: Mapping[str, Tensor]  # to write as they are
    files: HeldFiles
    write_optimizer: Callable[[Runtime, Path], None] | None
    precise: Collection[str] = ()  # keys that stay in float32
    indices: Collection[str] = ()  # keys that are stored as integers
    transposed: Collection[str] = ()  # stacks of experts that came with their matrices transposed
    is_adapter: bool = False
    base: Path | None = None  # the folder of an adapter's base
    overwrite: bool = False
    source_fault: str | None = None  # why carried tensors are lost, if the save is to go without those

    def fingerprint(self) -> tuple:
        """Only rank 0 touches files, so launched ranks need agree on no more than this."""
        return self.gathered, self.write_optimizer


def write(runtime: Runtime, save: Save) -> None:
    mesh, export = runtime.mesh, None
    with ExitStack() as stack:
        with mesh.world.together():
            if mesh.world.rank == 0:
                source = models.carried(runtime.rank, save.key)
                carried, lost = _carried_names(source, save)
                stack.enter_context(saving_to(save.folder))
                _check_folder(runtime, save, carried)
                with_optimizer = save.write_optimizer is not None
                export = Export(save.folder, save.shard_bytes, with_optimizer, save.is_adapter)
        with runtime.weights() as module:
            gatherer = Gatherer(module, mesh.replica, None if save.is_adapter else runtime.lora_change)
            for key, name in save.gathered.items():
                tensor = None if mesh.dp.rank else gatherer.gather(key)
                # This also keeps the other ranks from sending faster than the disk takes.
                with mesh.world.together():
                    if export and tensor is not None:
                        dtype = torch.float32 if key in save.precise else save.dtype
                        tensor = tensor.long() if key in save.indices else _cast(tensor, dtype, name)
                        tensor = tensor.flatten(1) if ".lora_B." in key else tensor
                        export.weights.add(name, tensor.mT if key in save.transposed else tensor)
        if save.write_optimizer:
            save.write_optimizer(runtime, export.optimizer if export else save.folder)
        with mesh.world.together():
            if export:
                _finish(export, save, source, carried)
                if lost:
                    raise CheckpointError(
                        f"{save.source_fault}, so {save.folder} lacks {listing(lost)}, which this model "
                        "had not loaded. All else is saved there, and loads with this model's options; "
                        "for any other use, add what it lacks from a copy of the checkpoint"
                    )


def _carried_names(source: Source, save: Save) -> tuple[list[str], list[str]]:
    """The carried tensors to write, and those that are lost."""
    names = [name for name in source.tensors if save.carried is None or save.carried.search(name)]
    coded = [name for name in names if save.dequantizes and not source.tensors[name].is_plain]
    if save.source_fault is None:
        if coded:
            raise ValueError(f"{coded[0]} is quantised and was not loaded, so it cannot be saved dequantised")
        return names, []
    coded_layers = {name.rpartition(".")[0] for name in coded}
    lost = {name for name in names if name.rpartition(".")[0] in coded_layers or _is_lost(source, name)}
    return [name for name in names if name not in lost], sorted(lost)


def _is_lost(source: Source, name: str) -> bool:
    try:
        source.read(name)
    except OSError:
        return True
    return False


def _check_folder(runtime: Runtime, save: Save, carried: Collection[str]) -> None:
    """Refuse to delete anything but the like of what is saved, unless the caller has allowed it."""
    folder, blueprint = Folder(save.folder), runtime.blueprint
    new: NewAdapter | NewModel
    if save.is_adapter:
        shapes = blueprint.held_inventory.shapes
        sizes = {unwrapped(name): prod(shapes[key]) for key, name in save.gathered.items()}
        sizes |= {unwrapped(name): tensor.numel() for name, tensor in save.others.items()}
        new = NewAdapter(sizes, save.base)
        new.require_base_stays(folder)
    else:
        unused = tasks.unused(blueprint.family, blueprint.task.name)
        new = NewModel(save.files.object(transformers.CONFIG), blueprint.inventory, unused, set(carried))
    if not save.overwrite:
        require_like(folder, new, save.files, with_optimizer=save.write_optimizer is not None)


def _cast(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    cast = tensor.to(dtype)
    if cast is not tensor and cast.isinf().any() and not tensor.isinf().any():
        raise ValueError(f"{name} has values too large for {dtype}")
    return cast


def _finish(export: Export, save: Save, source: Source, carried: Collection[str]) -> None:
    for name in carried:
        try:
            tensor = source.read(name).clone()
        except OSError as error:
            raise SourceLostError(str(error)) from None
        export.weights.add(name, tensor)
    for name, tensor in save.others.items():
        export.weights.add(name, tensor.clone())
    save.files.write(export.scratch)
    export.commit()
