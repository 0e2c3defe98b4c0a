"""Saves an optimizer's state, and starts an optimizer afresh or from a saved state.

The state is stored as whole tensors named "KEY/FIELD", where KEY is a weight's checkpoint key and FIELD is a
name such as "exp_avg". So any layout can resume from it. A JSON manifest has the counts, and for each weight
an entry with the optimizer's class, the names of the tensor fields and the values of the other fields.
"""

import json
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.json_files import read_object
from loaders.saving.export import optimizer_folder
from loaders.saving.parts import SavedPart
from loaders.saving.shard_files import ShardFiles
from loaders.saving.writing import JointWriter
from loaders.tensors.folders import open_folder
from loaders.tensors.sources import Source
from parallel.communicator import Communicator
from parallel.placement import Region, as_index
from zoo.definition.blueprint import Blueprint
from zoo.training.optimizer import ParameterGroup, RankOptimizer, Status
from zoo.training.saved_weights import require_saved_weights
from zoo.training.shards import Part
from zoo.training.trainer import MAX_LOSS_SCALE, MIN_LOSS_SCALE, Trainer

VERSION = 1
_MANIFEST = "optimizer.json"
_COUNTS = ("steps", "skipped", "skipped_in_a_row", "passes")
_COUNT_LIMIT = 10**8
_DEFAULTS = {"skipped_in_a_row": 0, "loss_scale": MAX_LOSS_SCALE}  # for the fields that a manifest may lack


@dataclass
class LocalState:
    """What one rank adds to a save of the optimizer."""

    parts: list[SavedPart]
    entries: dict[str, Any]  # of the manifest, for the weights of those parts
    counts: dict[str, Any]  # the rest of the manifest

    def write(self, writer: JointWriter, shards: ShardFiles | None) -> None:
        """Every rank must call this, and rank 0 gives the `shards`."""
        world = writer.world
        entries: dict[str, Any] = {}
        for rank_entries in world.gather_objects(self.entries):
            entries |= rank_entries
        entries = dict(sorted(entries.items()))
        order = [f"{key}/{field}" for key, entry in entries.items() for field in entry["tensors"]]
        writer.write(self.parts, shards, order)
        with world.together():
            if shards:
                manifest = {"version": VERSION, **self.counts, "weights": entries}
                (shards.folder / _MANIFEST).write_text(json.dumps(manifest))


def start_optimizer(
    trainer: Trainer,
    blueprint: Blueprint,
    weight_groups: Sequence[ParameterGroup],
    frozen: frozenset[str],
    saved: Path | None,
) -> Status:
    """Give the model a new optimizer, with the state in the folder `saved` if there is one.

    Every rank must call this. If it fails on any rank, all of them keep their earlier optimizer.
    """
    manifest = None
    state = None if saved is None else _find_state(trainer.mesh.world, saved)
    with trainer.mesh.world.together():
        optimizer = RankOptimizer(trainer.shards, weight_groups, frozen, trainer.offloads_optimizer)
        if saved is not None and state is not None:
            manifest = _read_manifest(state / _MANIFEST)
            require_saved_weights(trainer.shards, blueprint, saved)
            _read_state(optimizer, manifest, state)
        optimizer.start_schedules()
    if trainer.optimizer is not None:
        trainer.shards.set_requires_grad(trainer.optimizer.frozen, True)
    trainer.shards.set_requires_grad(frozen, False)
    trainer.optimizer = optimizer
    if manifest is not None:
        trainer.passes = manifest["passes"]
        trainer.loss_scale = manifest["loss_scale"]
    if trainer.spoiled_by is not None:
        trainer.clear_gradients()
    return optimizer.status


def _find_state(world: Communicator, saved: Path) -> Path:
    """The folder of the state that was `saved` with a model. Every rank must find that of the same save."""
    with world.together():
        state = optimizer_folder(saved) if world.rank == 0 else None
        if world.rank == 0 and state is None:
            raise CheckpointError(f"{saved} has no optimizer state; save(folder, optimizer=) writes one")
    name = world.broadcast(state.name if state else None)
    with world.together():
        with suppress(CheckpointError):
            state = state or optimizer_folder(saved)
        if state is None or state.name != name or not (state / _MANIFEST).is_file():
            raise CheckpointError(
                f"{saved} on {socket.gethostname()}, the host of rank {world.rank}, lacks rank 0's {name}. "
                "Without a shared disk a save lies on rank 0's host, so copy that whole folder to every host"
            )
    return state


def local_state(trainer: Trainer) -> LocalState:
    """The state of the parts that this rank owns, without a copy. This does not communicate."""
    optimizer = trainer.optimizer
    assert optimizer is not None
    parts = []
    entries = {}
    for group in optimizer.groups:
        for part, parameter in group.parameters.items():
            state = group.optimizer.state.get(parameter)
            if state:
                entry = _manifest_entry(group.optimizer_class.__name__, state)
                entries[part.region.key] = entry
                parts += [_saved_part(part, field, state[field]) for field in entry["tensors"]]
    counts = {
        "steps": optimizer.steps,
        "skipped": optimizer.skipped,
        "skipped_in_a_row": optimizer.skipped_in_a_row,
        "passes": trainer.passes,
        "loss_scale": trainer.loss_scale,
    }
    return LocalState(parts, entries, counts)


def _saved_part(part: Part, field: str, values: Tensor) -> SavedPart:
    name = f"{part.region.key}/{field}"
    is_all = part.is_whole or values.dim() == 0
    region = Region.whole(name, values.shape) if is_all else replace(part.region, key=name)
    return SavedPart.of(region, values.detach())


def _manifest_entry(class_name: str, state: dict[str, Any]) -> dict[str, Any]:
    tensor_fields = []
    values = {}
    for field, value in state.items():
        if isinstance(value, Tensor):
            tensor_fields.append(field)
        elif isinstance(value, int | float | str | None):
            values[field] = value
        else:
            raise ValueError(f"{class_name}'s {field} is a {type(value).__name__}, which cannot be saved")
    return {"optimizer": class_name, "tensors": sorted(tensor_fields), "values": values}


def _read_manifest(path: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = _DEFAULTS | read_object(path)
    version = manifest.get("version")
    if version != VERSION:
        raise CheckpointError(f"{path} has version {version!r}, but this zoo reads version {VERSION}")
    for name in _COUNTS:
        count = manifest.get(name)
        if type(count) is not int or not 0 <= count <= _COUNT_LIMIT:
            raise CheckpointError(f"{path} has {name}={count!r}, which is not a count up to {_COUNT_LIMIT}")
    scale = manifest["loss_scale"]
    if type(scale) not in (int, float) or not MIN_LOSS_SCALE <= scale <= MAX_LOSS_SCALE:
        bounds = f"{MIN_LOSS_SCALE} to {MAX_LOSS_SCALE}"
        raise CheckpointError(f"{path} has loss_scale={scale!r}, which is not a number from {bounds}")
    if not isinstance(manifest.get("weights"), dict):
        raise CheckpointError(f"{path} lists no weights")
    for key, entry in manifest["weights"].items():
        match entry:
            case {"optimizer": str(), "tensors": list(), "values": dict()}:
                pass
            case _:
                raise CheckpointError(f"{path} has a damaged entry for {key}: {entry!r:.80}")
    return manifest


def _read_state(optimizer: RankOptimizer, manifest: dict[str, Any], folder: Path) -> None:
    """Load the saved state of the parts that this rank owns. This does not communicate."""
    entries = manifest["weights"]
    unknown_keys = entries.keys() - optimizer.shards.keys
    if unknown_keys:
        raise CheckpointError(f"{folder} has state for {min(unknown_keys)}, which this model lacks")
    has_tensors = any(entry["tensors"] for entry in entries.values())
    source = open_folder(folder) if has_tensors else None
    for group in optimizer.groups:
        class_name = group.optimizer_class.__name__
        state_dict = group.optimizer.state_dict()
        for index, part in enumerate(group.parameters):
            key = part.region.key
            if key not in entries:
                continue
            entry = entries[key]
            if entry["optimizer"] != class_name:
                raise ValueError(
                    f"the state of {key} in {folder} is {entry['optimizer']}'s, not {class_name}'s"
                )
            tensors = {field: _read_tensor(source, part, field, folder) for field in entry["tensors"]}
            state_dict["state"][index] = entry["values"] | tensors
        group.optimizer.load_state_dict(state_dict)
    optimizer.steps = manifest["steps"]
    optimizer.skipped = manifest["skipped"]
    optimizer.skipped_in_a_row = manifest["skipped_in_a_row"]


def _read_tensor(source: Source | None, part: Part, field: str, folder: Path) -> Tensor:
    """The entries of a stored state tensor that belong to `part`."""
    region = part.region
    name = f"{region.key}/{field}"
    if source is None or name not in source.tensors:
        raise CheckpointError(f"{folder} lacks {name}")
    shape = source.tensors[name].shape
    if part.is_whole or not shape:
        return source.read(name).clone()
    if shape != region.stored_shape:
        raise CheckpointError(f"{name} in {folder} has shape {list(shape)}, not {list(region.stored_shape)}")
    values = region.orient(source.read(name, as_index(region.box)))
    return values.clone(memory_format=torch.contiguous_format)
