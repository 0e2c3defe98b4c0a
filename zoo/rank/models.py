"""The models that a rank holds, each under a key."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loaders.files.folder import FileSnapshot
from loaders.tensors.sources import Source
from parallel.launch import Rank
from zoo.checkpoint.drafts import DraftModel
from zoo.checkpoint.tensors import SaveOnlyTensors
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.rank.runtime import Runtime


@dataclass(frozen=True)
class ModelToLoad:
    """All that a rank needs to load its part."""

    blueprint: Blueprint
    options: RankOptions
    source: Source
    carried: SaveOnlyTensors
    snapshot: FileSnapshot  # of the files that all this came from
    draft: DraftModel | None = None

    def fingerprint(self) -> tuple:
        """What must agree among launched ranks. Their folders may differ, so a few weights stand for them."""
        blueprint, tensors = self.blueprint, self.source.tensors
        vectors = sorted(name for name, stored in tensors.items() if len(stored.shape) == 1)
        sampled = [self.source.read(name, (slice(0, 1),)).float() for name in sorted(tensors)[-2:]]
        sampled += [self.source.read(name).float() for name in vectors[:: len(vectors) // 4 + 1]]
        fields = {
            name: value for name, value in blueprint.family.config.fields.items() if name != "_name_or_path"
        }
        model = (type(blueprint.family), blueprint.task, str(blueprint.dtype), blueprint.layout)
        choices = (blueprint.exact, blueprint.expert_parallel, blueprint.lora, blueprint.schemes)
        return model, choices, repr(sorted(fields.items())), self.options, sampled


def start(rank: Rank, model: ModelToLoad) -> int:
    """Load this rank's part. Returns the key under which it is kept."""
    kind = Runtime
    if model.blueprint.lora:
        from zoo.rank.lora import LoraRuntime as kind  # type: ignore[assignment]
    elif model.options.trainable:
        from zoo.rank.trainable import TrainableRuntime as kind  # type: ignore[assignment]
    runtime = kind(rank, model.blueprint, model.options)
    with runtime.on_device(), runtime.mesh.world.together():
        runtime.load(model.source)
        if model.draft:
            runtime.load_draft(model.draft)
        trains_whole = model.options.trainable and not model.blueprint.lora
        kept = model.carried.secured(trains_whole) if runtime.mesh.world.rank == 0 else None
        # Launched ranks each opened the folder, and have all done so by now, so this shows that they agree.
        model.snapshot.check()
    with runtime.on_device():
        runtime.start()
    key = next(rank.state.setdefault("keys", itertools.count()))
    rank.state[key], rank.state[key, "carried"] = runtime, kept
    return key


def carried(rank: Rank, key: int) -> Source:
    """The tensors that only a save needs. Rank 0 has them."""
    return rank.state[key, "carried"]


def invoke(rank: Rank, key: int, function: Callable[..., Any], *args: Any) -> Any:
    runtime = rank.state[key]
    with runtime.calling():
        return function(runtime, *args)


def stop(rank: Rank, key: int) -> None:
    rank.discard(key, (key, "carried"))
