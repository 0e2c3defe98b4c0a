"""The model that `draft=` names for speculative decoding, checked against the model that it drafts for."""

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

# A tuned model may have added a few tokens, which its draft then never guesses.
_LEAST_SHARE_OF_SAME_TOKENS = 0.99
_ANY_NAME = ""  # a pattern that every tensor's name matches


@dataclass(frozen=True)
class DraftModel:
    blueprint: Blueprint  # for one rank, since a draft model is never split
    source: Source
    snapshot: FileSnapshot


def draft_kind(draft: Any) -> str | None:
    """What `draft=` asks for: "ngram", "mtp", "checkpoint" or None."""
    if not isinstance(draft, str | os.PathLike | None):
        raise ValueError(f"draft must be 'ngram', 'mtp' or a smaller checkpoint, not {draft!r:.80}")
    if draft is None:
        return None
    return str(draft) if draft in ("ngram", "mtp") else "checkpoint"


def draft_model(draft: Any, checkpoint: Checkpoint, blueprint: Blueprint) -> DraftModel | None:
    """The model that drafts for `checkpoint`, or None if `draft` needs no model."""
    kind = _checked_kind(draft, blueprint)
    if kind == "mtp":
        return _from_draft_layers(checkpoint, blueprint)
    if kind == "checkpoint":
        return _from_smaller_checkpoint(Checkpoint(draft, vision=False), checkpoint, blueprint)
    return None


def draft_blueprint(draft: Any, checkpoint: Checkpoint, blueprint: Blueprint) -> Blueprint | None:
    """The blueprint of `draft_model`, for a plan, which reads no weights."""
    kind = _checked_kind(draft, blueprint)
    if kind == "mtp":
        return _draft_layers_blueprint(checkpoint, blueprint)
    if kind == "checkpoint":
        return Checkpoint(draft, vision=False, config_only=True).blueprint(
            Layout(), "generate", blueprint.dtype
        )
    return None


def _checked_kind(draft: Any, main: Blueprint) -> str | None:
    kind = draft_kind(draft)
    if kind and main.task.name != "generate":
        raise ValueError(f"draft is for generation, but the task is {main.task.name!r}")
    return kind


def _draft_layers_blueprint(checkpoint: Checkpoint, main: Blueprint) -> Blueprint:
    keys = main.family.draft_layers()
    if keys is None:
        raise ValueError(
            f"draft='mtp' needs draft layers, and zoo knows of none in {checkpoint.architecture}"
        )
    return Blueprint(
        DraftFamily(main.family, keys), Task("generate"), main.dtype, Layout(), main.quantization
    )


def _from_draft_layers(checkpoint: Checkpoint, main: Blueprint) -> DraftModel:
    blueprint = _draft_layers_blueprint(checkpoint, main)
    inventory = blueprint.inventory
    source = checkpoint.stored
    if not any(inventory.key(name) and not main.inventory.key(name) for name in source.tensors):
        raise ValueError(f"draft='mtp' needs draft layers, and the checkpoint {checkpoint.name!r} has none")
    if main.quantization:
        source = unpacked(source, main.quantization, inventory)
    return DraftModel(blueprint, inventory.match(source, unused=[_ANY_NAME]), checkpoint.snapshot)


def _from_smaller_checkpoint(draft: Checkpoint, checkpoint: Checkpoint, main: Blueprint) -> DraftModel:
    blueprint = draft.blueprint(Layout(), "generate", main.dtype)
    if not _have_same_vocabulary(draft, checkpoint):
        raise ValueError(f"the draft {draft.name!r} has another vocabulary than {checkpoint.name!r}")
    main_weights_per_rank = main.weights_for_a_token / main.layout.tp
    if blueprint.weights_for_a_token > main_weights_per_rank / 2:
        warnings.warn(
            f"the draft {draft.name!r} is too large to save much time, so it will seldom run", stacklevel=5
        )
    return DraftModel(blueprint, draft.source(blueprint), draft.snapshot)


def _have_same_vocabulary(draft: Checkpoint, main: Checkpoint) -> bool:
    """Compares the tokenizers, or only the sizes of the vocabularies if either model has no tokenizer."""
    draft_tokenizer = draft.tokenizer()
    main_tokenizer = main.tokenizer()
    if not (draft_tokenizer and draft_tokenizer.present and main_tokenizer and main_tokenizer.present):
        return draft.family.vocabulary == main.family.vocabulary
    draft_ids = draft_tokenizer.backend.get_vocab()
    main_ids = main_tokenizer.backend.get_vocab()
    same_count = sum(main_ids.get(token) == token_id for token, token_id in draft_ids.items())
    return same_count > _LEAST_SHARE_OF_SAME_TOKENS * len(main_ids)
