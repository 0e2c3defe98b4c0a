"""What `draft=` names, checked against the model that it drafts for."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

from loaders.files.folder import FileSnapshot
from loaders.quantized import unpacked
from loaders.tensors.sources import Source
from parallel.mesh import Layout
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.definition.blueprint import Blueprint
from zoo.definition.drafts import DraftFamily
from zoo.definition.network import Task

_WITHOUT_CHECKPOINT = ("ngram", "mtp")


@dataclass(frozen=True)
class DraftModel:
    blueprint: Blueprint  # for one rank
    source: Source
    snapshot: FileSnapshot


def draft_kind(draft: Any) -> str | None:
    if not isinstance(draft, str | os.PathLike | None):
        raise ValueError(f"draft must be 'ngram', 'mtp' or a smaller checkpoint, not {draft!r:.80}")
    return draft if draft is None or draft in _WITHOUT_CHECKPOINT else "checkpoint"  # type: ignore[return-value]


def draft_model(draft: Any, checkpoint: Checkpoint, blueprint: Blueprint) -> DraftModel | None:
    kind = draft_kind(draft)
    if kind and blueprint.task.name != "generate":
        raise ValueError(f"draft is for generation, but the task is {blueprint.task.name!r}")
    if kind == "mtp":
        return _own_layers(checkpoint, blueprint)
    return _smaller(Checkpoint(draft, vision=False), checkpoint, blueprint) if kind == "checkpoint" else None


def _own_layers(checkpoint: Checkpoint, main: Blueprint) -> DraftModel:
    if (keys := main.family.draft_layers()) is None:
        raise ValueError(
            f"draft='mtp' needs draft layers, and zoo knows of none in {checkpoint.architecture}"
        )
    family, stored = DraftFamily(main.family, keys), checkpoint.stored
    blueprint = Blueprint(family, Task("generate"), main.dtype, Layout(), main.quantization)
    inventory = blueprint.inventory
    if not any(inventory.key(name) and not main.inventory.key(name) for name in stored.tensors):
        raise ValueError(f"draft='mtp' needs draft layers, and the checkpoint {checkpoint.name!r} has none")
    source = unpacked(stored, main.quantization, inventory) if main.quantization else stored
    return DraftModel(blueprint, inventory.match(source, unused=[""]), checkpoint.snapshot)


def _smaller(draft: Checkpoint, checkpoint: Checkpoint, main: Blueprint) -> DraftModel:
    blueprint = draft.blueprint(Layout(), "generate", main.dtype)
    tokenizers = [own for own in (draft.tokenizer(), checkpoint.tokenizer()) if own and own.present]
    if len(tokenizers) == 2:
        # A tuned model may have added a few tokens, which its draft then never guesses.
        theirs, ours = (own.backend.get_vocab() for own in tokenizers)
        same = sum(ours.get(piece) == token for piece, token in theirs.items()) > 0.99 * len(ours)
    else:
        same = blueprint.family.vocabulary == main.family.vocabulary
    if not same:
        raise ValueError(f"the draft {draft.name!r} has another vocabulary than {checkpoint.name!r}")
    if 2 * blueprint.weights_for_a_token * main.layout.tp > main.weights_for_a_token:
        warnings.warn(
            f"the draft {draft.name!r} is too large to save much time, so it will seldom run", stacklevel=5
        )
    return DraftModel(blueprint, draft.source(blueprint), draft.snapshot)
