"""Loads, calls and drops the models that a rank holds. Each is kept in `rank.state`, under a key."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from loaders.files.folder import FileSnapshot
from loaders.tensors.sources import Source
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

    def fingerprint(self) -> tuple:
        """What launched ranks must agree on. Their folders may differ, so a few weights stand for those."""
        blueprint = self.blueprint
        model = (type(blueprint.family), blueprint.task, str(blueprint.dtype), blueprint.layout)
        choices = (blueprint.exact, blueprint.expert_parallel, blueprint.lora, blueprint.schemes)
        config = dict(blueprint.family.config.fields)
        config.pop("_name_or_path", None)
        return model, choices, repr(sorted(config.items())), self.options, _sample_weights(self.source)


def _sample_weights(source: Source) -> list[Tensor]:
    """The first rows of the last two tensors, and up to four whole vectors. These are cheap to read."""
    names = sorted(source.tensors)
    first_rows = [source.read(name, (slice(0, 1),)).float() for name in names[-2:]]
    vector_names = [name for name in names if len(source.tensors[name].shape) == 1]
    step = len(vector_names) // 4 + 1
    vectors = [source.read(name).float() for name in vector_names[::step]]
    return first_rows + vectors


def start(rank: Rank, model: ModelToLoad) -> int:
    """Load this rank's part. Returns the key under which it is kept."""
    runtime = _runtime_class(model)(rank, model.blueprint, model.options)
    save_only = None
    with runtime.on_device(), runtime.mesh.world.together():
        runtime.load(model.source)
        if model.draft:
            runtime.load_draft(model.draft)
        if runtime.mesh.world.rank == 0:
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
    """The checkpoint's tensors that are not loaded, but that a save writes. Only rank 0 has them."""
    return rank.state[key, _SAVE_ONLY]


def invoke(rank: Rank, key: int, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(runtime, *args)` with the runtime of the model that has `key`."""
    runtime = rank.state[key]
    with runtime.calling():
        return function(runtime, *args)


def stop(rank: Rank, key: int) -> None:
    rank.discard(key, (key, _SAVE_ONLY))
