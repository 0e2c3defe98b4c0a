"""A LoRA that stays apart from its base, to be trained or chosen for each request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from loaders.errors import CheckpointError
from loaders.formats.peft.adapter import CONFIG, Adapter
from loaders.formats.peft.targets import Targets
from loaders.names import Inventory, listing, unwrapped
from loaders.tensors.sources import Joined, Reshaped, Source

_PARTS = ("A.weight", "B.weight")


class Pair(NamedTuple):
    """The keys of A, `[experts * rank, in]`, and of B, `[out, rank]` or `[out, rank, experts]`."""

    a: str
    b: str
    rank: int
    scale: float


@dataclass(frozen=True)
class Lora:
    pairs: Mapping[str, Pair]  # by the key of the weight that each changes
    source: Source  # their tensors
    copies: Mapping[str, str]  # for the keys of `modules_to_save`, which are trained whole, PEFT's names
    others: Mapping[str, Tensor]  # what only a save needs
    fields: Mapping[str, Any]  # of its config
    dropout: float

    @property
    def names(self) -> dict[str, str]:
        """PEFT's name, without its prefix, for each key that is trained."""
        return {key: key for pair in self.pairs.values() for key in (pair.a, pair.b)} | dict(self.copies)

    def fingerprint(self) -> tuple:
        return self.pairs, self.copies, self.dropout


def read_lora(adapter: Adapter, inventory: Inventory, unused: list[str]) -> Lora:
    """`unused` are patterns for the tensors that the model does not build."""
    config, targets, stored = adapter.config, Targets(adapter, inventory, unused), adapter.stored
    for field in "use_dora", "lora_bias", "trainable_token_indices", "velora_config", "monteclora_config":
        if config.fields.get(field):
            raise _only_merged(adapter, f"sets {field}")
    if (bias := config.fields.get("bias", default="none")) != "none":
        raise _only_merged(adapter, f"sets bias={bias!r}")
    pairs: dict[str, Pair] = {}
    places: dict[str, tuple[Source, str]] = {}
    for name, layer, parts in targets.loras():
        if (key := targets.key(name)) is None:
            continue
        if len(shape := inventory.shapes[key]) < 2 or "embedding_A" in parts:
            raise _only_merged(adapter, f"has a LoRA for {layer}, which is no linear layer")
        experts, outputs, inputs = (1, *shape)[-3:]
        outputs, inputs = (inputs, outputs) if key in targets.transposed else (outputs, inputs)
        (_, a), (_, b) = map(targets.factors(layer, parts, outputs, inputs, experts).__getitem__, _PARTS)
        pairs[key] = pair = Pair(unwrapped(a), unwrapped(b), int(config.rank(layer)), config.scale(layer))
        by_expert = Reshaped(stored, b, (outputs, pair.rank, experts)) if len(shape) == 3 else stored
        places |= {pair.a: (stored, a), pair.b: (by_expert, b)}
    copies = {key: own for name, own in adapter.copies.items() if (key := targets.key(name))}
    taken = {*copies.values(), *(name for _, name in places.values())}
    others = {name: stored.read(name).clone() for name in stored.tensors if name not in taken}
    if not pairs:
        raise CheckpointError(f"{config.fields.where} targets no layer that this model has loaded")
    if not 0 <= (dropout := config.fields.number("lora_dropout", 0)) < 1:
        raise config.fields.wrong("lora_dropout", "at least 0 and below 1")
    copies = {key: unwrapped(name) for key, name in copies.items()}
    return Lora(pairs, Joined(places), copies, others, config.fields.fields, dropout)


def require_pairs_alone(adapter: Adapter) -> None:
    if adapter.whole:
        raise _only_merged(adapter, f"comes with whole tensors, {listing(adapter.whole, 3)}")


def _only_merged(adapter: Adapter, fault: str) -> CheckpointError:
    return CheckpointError(
        f"{adapter.folder.path / CONFIG} {fault}. Such an adapter cannot be kept apart from its base; "
        "zoo.load(base, adapter=folder) merges one"
    )
