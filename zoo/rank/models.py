"""Loads, calls and drops the models that a rank holds. Each is kept in `rank.state`, under a key."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loaders.files.folder import FileSnapshot
from loaders.tensors.sources import Source
from loaders.tensors.views import Joined
from parallel.launch import Rank
from zoo.checkpoint.drafts import DraftModel
from zoo.checkpoint.tensors import SaveOnlyTensors
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.rank.runtime import Runtime

# Together with a model's key, this is the key of its save-only tensors.
_SAVE_ONLY = "save-only tensors"


@dataclass(frozen=True)
class ModelToLoad:
    """All that a rank needs to load its part."""

    blueprint: Blueprint
    options: RankOptions
    source: Source
    save_only: SaveOnlyTensors
    snapshot: FileSnapshot  # of the files that all this came from
    draft: DraftModel | None = None
    seed: int | None = None  # if any weights are random

    def fingerprint(self) -> tuple:
        """What launched ranks must agree on. Their programs have compared the checkpoints already."""
        blueprint = self.blueprint
        model = (type(blueprint.family), blueprint.task, str(blueprint.dtype), blueprint.layout)
        choices = (blueprint.exact, blueprint.lora, blueprint.schemes)
        return model, choices, self.options, self.seed


def start(rank: Rank, model: ModelToLoad) -> int:
    """Load this rank's part. Returns the key under which it is kept."""
    runtime = _runtime_class(model)(rank, model.blueprint, model.options)
    save_only: Source = Joined({})
    with runtime.on_device(), runtime.mesh.world.together():
        runtime.load(model.source)
        if model.draft:
            runtime.load_draft(model.draft)
        if runtime.mesh.world.rank == model.save_only.keeper:
            trains_all_weights = model.options.trainable and not model.blueprint.lora
            save_only = model.save_only.secured(trains_all_weights)
        # Launched ranks each opened the folder, and all have done so by now. If no file has changed since,
        # they have read the same checkpoint.
        model.snapshot.check()
    with runtime.on_device():
        runtime.start()

    key = next(rank.state.setdefault("keys", itertools.count()))
    rank.state[key] = runtime
    rank.state[key, _SAVE_ONLY] = save_only
    return key


def _runtime_class(model: ModelToLoad) -> type[Runtime]:
    # Training is imported only here, so that a worker that only runs inference starts sooner.
    if model.blueprint.lora:
        from zoo.rank.lora import LoraRuntime

        return LoraRuntime
    if model.options.trainable:
        from zoo.rank.trainable import TrainableRuntime

        return TrainableRuntime
    return Runtime


def save_only_tensors(rank: Rank, key: int) -> Source:
    """This rank's part of the checkpoint's tensors that are not loaded, but that a save writes."""
    return rank.state[key, _SAVE_ONLY]


def invoke(rank: Rank, key: int, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(runtime, *args)` with the runtime of the model that has `key`."""
    runtime = rank.state[key]
    with runtime.calling():
        return function(runtime, *args)


def stop(rank: Rank, key: int) -> None:
    rank.discard(key, (key, _SAVE_ONLY))
