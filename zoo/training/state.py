"""An optimizer's state on disk: whole tensors by checkpoint key, so that any layout can read it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.stored_file import read_object
from loaders.saving.export import write_shards
from loaders.tensors.sources import Source, open_folder
from parallel.placement import Region, as_index
from zoo.definition.blueprint import Blueprint
from zoo.training.optimizer import ParameterGroup, RankOptimizer, Status, Updater
from zoo.training.saved_weights import require_saved_weights
from zoo.training.shards import Part
from zoo.training.trainer import LOSS_SCALES, Trainer

VERSION = 1
_MANIFEST = "optimizer.json"
_COUNTS = ("steps", "skipped", "skipped_in_a_row", "passes")
_OPTIONAL = {"skipped_in_a_row": 0, "loss_scale": LOSS_SCALES[1]}
_COUNT_LIMIT = 10**8


class SavedRun(NamedTuple):
    weights: Path  # the folder that was given to `save`
    state: Path  # the optimizer's, within it


def start_optimizer(
    trainer: Trainer,
    blueprint: Blueprint,
    weight_groups: Sequence[ParameterGroup],
    frozen: frozenset[str],
    saved: SavedRun | None,
) -> Status:
    """Give the model a new optimizer, with the state of the `saved` run if there is one."""
    manifest = None
    with trainer.mesh.world.together():
        optimizer = RankOptimizer(trainer.shards, weight_groups, frozen)
        if saved is not None:
            manifest = _read_manifest(saved.state / _MANIFEST)
            require_saved_weights(trainer.shards, blueprint, saved.weights)
            _read_state(optimizer, manifest, saved.state)
        optimizer.start_schedules()
    if trainer.optimizer is not None:
        trainer.shards.require_gradients(trainer.optimizer.frozen, True)
    trainer.shards.require_gradients(frozen, False)
    trainer.optimizer = optimizer
    if manifest is not None:
        trainer.passes = manifest["passes"]
        trainer.loss_scale = manifest["loss_scale"]
    if trainer.spoiled_by is not None:
        trainer.clear_gradients()
    return optimizer.status


def write_state(trainer: Trainer, folder: Path) -> None:
    """Run on every rank. Rank 0 writes."""
    optimizer, world = trainer.optimizer, trainer.mesh.world
    assert optimizer is not None
    optimizer.require_sound()
    states: dict[str, list[tuple[Part, dict[str, Any]]]] = {}
    entries: dict[str, Any] = {}
    with world.together():
        for updater in optimizer.updaters:
            for part, weight in updater.weights.items():
                if state := updater.optimizer.state.get(weight):
                    states.setdefault(part.region.key, []).append((part, state))
                    entries[part.region.key] = _entry(updater, state)
    entries = dict(
        sorted(
            {key: entry for own in world.all_gather_objects(entries) for key, entry in own.items()}.items()
        )
    )

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for key, entry in entries.items():
            for name in entry["tensors"]:
                own = [(_split(part, state[name]), state[name].cpu()) for part, state in states.get(key, [])]
                if found := [pair for pairs in world.gather_objects(own) for pair in pairs]:
                    yield f"{key}/{name}", _joined(found)

    stream, failure = tensors(), None
    if world.rank == 0:
        manifest = {
            "version": VERSION,
            "steps": optimizer.steps,
            "skipped": optimizer.skipped,
            "skipped_in_a_row": optimizer.skipped_in_a_row,
            "passes": trainer.passes,
            "loss_scale": trainer.loss_scale,
            "weights": entries,
        }
        try:
            write_shards(folder, stream)
            (folder / _MANIFEST).write_text(json.dumps(manifest))
        except OSError as error:
            failure = error
    for _ in stream:  # keeps the ranks in step, even past a failure
        pass
    with world.together():
        if failure is not None:
            raise failure


def _entry(updater: Updater, state: dict[str, Any]) -> dict[str, Any]:
    kind = updater.weight_group.kind.__name__
    values = {name: value for name, value in state.items() if not isinstance(value, Tensor)}
    for name, value in values.items():
        if not isinstance(value, int | float | str | None):
            raise ValueError(f"{kind}'s {name} is a {type(value).__name__}, which cannot be saved")
    return {"optimizer": kind, "tensors": sorted(state.keys() - values.keys()), "values": values}


def _split(part: Part, tensor: Tensor) -> Region | None:
    """The region of the whole state that `tensor` is, or None if it is all of it."""
    return None if part.whole or not tensor.dim() else part.region


def _joined(found: Sequence[tuple[Any, Tensor]]) -> Tensor:
    region, first = found[0]
    if region is None:
        return first.clone(memory_format=torch.contiguous_format)
    whole = first.new_zeros(region.stored_shape)
    for region, tensor in found:
        region.view(whole).copy_(tensor)
    return whole


def _read_state(optimizer: RankOptimizer, manifest: dict[str, Any], folder: Path) -> None:
    """Does not communicate."""
    entries = manifest["weights"]
    if unknown := entries.keys() - optimizer.shards.by_key.keys():
        raise CheckpointError(f"{folder} has state for {min(unknown)}, which this model lacks")
    source = open_folder(folder) if any(entry["tensors"] for entry in entries.values()) else None
    for updater in optimizer.updaters:
        saved, kind = updater.optimizer.state_dict(), updater.weight_group.kind.__name__
        for index, part in enumerate(updater.weights):
            if (entry := entries.get(part.region.key)) is None:
                continue
            if entry["optimizer"] != kind:
                raise ValueError(
                    f"the state of {part.region.key} in {folder} is {entry['optimizer']}'s, not {kind}'s"
                )
            tensors = {name: _read_tensor(source, part, name, folder) for name in entry["tensors"]}
            saved["state"][index] = entry["values"] | tensors
        updater.optimizer.load_state_dict(saved)
    optimizer.steps, optimizer.skipped = manifest["steps"], manifest["skipped"]
    optimizer.skipped_in_a_row = manifest["skipped_in_a_row"]


def _read_manifest(path: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = _OPTIONAL | read_object(path)
    if manifest.get("version") != VERSION:
        raise CheckpointError(
            f"{path} has version {manifest.get('version')!r}, but this zoo reads version {VERSION}"
        )
    for name in _COUNTS:
        if type(count := manifest.get(name)) is not int or not 0 <= count <= _COUNT_LIMIT:
            raise CheckpointError(f"{path} has {name}={count!r}, which is not a count up to {_COUNT_LIMIT}")
    scale, (least, most) = manifest["loss_scale"], LOSS_SCALES
    if type(scale) not in (int, float) or not least <= scale <= most:
        raise CheckpointError(
            f"{path} has loss_scale={scale!r}, which is not a number from {least} to {most}"
        )
    if not isinstance(manifest.get("weights"), dict):
        raise CheckpointError(f"{path} lists no weights")
    for key, entry in manifest["weights"].items():
        match entry:
            case {"optimizer": str(), "tensors": list(), "values": dict()}:
                pass
            case _:
                raise CheckpointError(f"{path} has a damaged entry for {key}: {entry!r:.80}")
    return manifest


def _read_tensor(source: Source | None, part: Part, field: str, folder: Path) -> Tensor:
    region, name = part.region, f"{part.region.key}/{field}"
    if source is None or name not in source.tensors:
        raise CheckpointError(f"{folder} lacks {name}")
    shape = source.tensors[name].shape
    if part.whole or not shape:
        return source.read(name).clone()
    if shape != region.stored_shape:
        raise CheckpointError(f"{name} in {folder} has shape {list(shape)}, not {list(region.stored_shape)}")
    return region.orient(source.read(name, as_index(region.box))).clone(memory_format=torch.contiguous_format)
