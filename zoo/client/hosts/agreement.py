"""What the hosts tell each other about their checkpoints, and the checks that those are one checkpoint.

Each `require_` and `merged_` function takes the ranks' messages by the names of their senders.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from loaders.errors import CheckpointError, listing
from loaders.files.downloads import downloaded_commit
from loaders.formats.peft.trained_base import weights_digest
from loaders.tensors.samples import sample_digest, spread
from loaders.tensors.shards import Shards
from loaders.tensors.sources import Source, Stored
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.definition.blueprint import Blueprint

_DIGITS = 16
# Tensors up to this size, such as a quantised layer's settings and the KV scales, are sent to every rank.
_SMALL_BYTES = 1024
_SAMPLED_TENSORS = 1024  # in all, with the same number from each shard
_LEAST_SAMPLED_IN_A_SHARD = 16


class Identity(NamedTuple):
    """What is known of a rank's checkpoint before any of its shards is opened."""

    config: dict[str, str]  # the text of each field
    adapter: str | None  # a digest of its weights
    is_partial: bool  # whether it comes from the Hub, or lacks some shards
    commit: str | None
    index_digest: str | None  # of the index of shards

    @classmethod
    def of(cls, checkpoint: Checkpoint, shards: Shards | None) -> "Identity":
        config = {name: _text(value) for name, value in checkpoint.fields.items() if name != "_name_or_path"}
        adapter = weights_digest(checkpoint.adapter.stored) if checkpoint.adapter else None
        address = checkpoint.address
        is_from_hub = address is not None and not address.is_local
        commit = address.revision if address else None
        if shards and not is_from_hub:
            commit = downloaded_commit(shards.folder.place(shards.index))
        lacks_shards = shards is not None and not all(map(shards.is_on_disk, shards.files))
        return cls(
            config=config,
            adapter=adapter,
            is_partial=is_from_hub or lacks_shards,
            commit=commit,
            index_digest=_index_digest(shards) if shards else None,
        )


class Contents(NamedTuple):
    """What a rank has found in the files that it has opened."""

    names: str  # a digest of the names of all the checkpoint's tensors
    headers: dict[str, Stored]
    samples: dict[str, str]  # digests of a few values of some tensors
    copies: dict[str, Tensor]  # the small tensors, whose values every rank needs for its checks

    @classmethod
    def of(cls, at_hand: Source, shards: Shards | None, with_copies: bool) -> "Contents":
        """`at_hand` are the tensors of the open `shards`, or all those of a checkpoint without an index."""
        copies = {}
        if with_copies:
            small_names = [name for name, stored in at_hand.tensors.items() if _is_small(stored)]
            copies = {name: at_hand.read(name).clone() for name in small_names}
        if shards is None:
            samples = _samples(at_hand, at_hand.tensors, _SAMPLED_TENSORS)
            return cls(_digest(sorted(at_hand.tensors)), at_hand.tensors, samples, copies)

        samples = {}
        count = max(_SAMPLED_TENSORS // max(len(shards.files), 1), _LEAST_SAMPLED_IN_A_SHARD)
        for file, names in shards.names_in.items():
            if shard := shards.opened.get(file) or shards.spare(file):
                samples |= _samples(shard, names, count)
        return cls(_digest(sorted(shards.file_of)), at_hand.tensors, samples, copies)


def require_same_identity(identities: Mapping[str, Identity]) -> bool:
    """Returns whether any rank has only a part of the checkpoint."""
    fields = dict.fromkeys(field for identity in identities.values() for field in identity.config)
    for field in fields:
        values = {sender: identity.config.get(field, "unset") for sender, identity in identities.items()}
        _require_same(f"the config's {field}", values)
    _require_same(
        "the adapter", {sender: identity.adapter or "none" for sender, identity in identities.items()}
    )

    # Whole folders are compared by their values, so those may differ in how they were fetched and sharded.
    if not any(identity.is_partial for identity in identities.values()):
        return False
    commits = {sender: identity.commit for sender, identity in identities.items() if identity.commit}
    _require_same("the Hub commit", commits, advice="; fetch the same revision on every host")
    indexes = {sender: own.index_digest for sender, own in identities.items() if own.index_digest}
    _require_same("the digest of the index of shards", indexes)
    return True


def choices(checkpoint: Checkpoint, blueprint: Blueprint) -> dict[str, str]:
    """What decides which tensors each rank reads, besides the checkpoint."""
    return {
        "family": checkpoint.kind.__name__,
        "task": str(blueprint.task),
        "layers": str([len(layers) for layers in blueprint.layout.layers]),
        "vision": str(checkpoint.vision),
        "expert_parallel": str(blueprint.layout.ep),
    }


def require_same_choices(by_sender: Mapping[str, dict[str, str]]) -> None:
    for name in next(iter(by_sender.values())):
        _require_same(name, {sender: own[name] for sender, own in by_sender.items()}, kind="options")


def merged_contents(contents: Mapping[str, Contents]) -> tuple[dict[str, Stored], dict[str, Tensor]]:
    """The headers and the small tensors that any rank has. Refuses a tensor on which two ranks differ."""
    _require_same("the digest of the tensors' names", {sender: own.names for sender, own in contents.items()})
    headers = _merged("shapes or dtypes", {sender: own.headers for sender, own in contents.items()})
    _merged("values", {sender: own.samples for sender, own in contents.items()})
    copies: dict[str, Tensor] = {}
    for own in contents.values():
        copies |= own.copies
    return headers, copies


def _is_small(stored: Stored) -> bool:
    return prod(stored.shape) * stored.dtype.itemsize <= _SMALL_BYTES


def _samples(source: Source, names: Iterable[str], count: int) -> dict[str, str]:
    samples = {name: sample_digest(source, name) for name in spread(names, count)}
    source.release()
    return samples


def _merged(aspect: str, by_sender: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for sender, entries in by_sender.items():
        differing = [name for name, entry in entries.items() if merged.setdefault(name, entry) != entry]
        if differing:
            earlier = next(other for other, theirs in by_sender.items() if differing[0] in theirs)
            raise CheckpointError(
                f"the ranks have different weights: {earlier} and {sender} have other {aspect} in "
                f"{listing(sorted(differing), 3)}"
            )
    return merged


def _require_same(
    subject: str, by_sender: Mapping[str, str], kind: str = "checkpoints", advice: str = ""
) -> None:
    senders_by_value: dict[str, str] = {}
    for sender, value in by_sender.items():
        senders_by_value.setdefault(value, sender)
    if len(senders_by_value) > 1:
        findings = ", but ".join(f"{value:.200} for {sender}" for value, sender in senders_by_value.items())
        raise CheckpointError(f"the ranks have different {kind}: {subject} is {findings}{advice}")


def _text(value: Any) -> str:
    """A text for a config's value, in which the order of a section's fields plays no part."""
    as_json = json.loads(json.dumps(value, default=str))  # this makes all keys texts, which can be sorted
    return json.dumps(as_json, sort_keys=True)


def _index_digest(shards: Shards) -> str:
    return _digest(shards.folder.object(shards.index))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGITS]
