"""A LoRA that stays apart from its base, to be trained or chosen for each request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from loaders.errors import CheckpointError, listing
from loaders.formats.peft.adapter import CONFIG, Adapter
from loaders.formats.peft.targets import StoredLora, Targets
from loaders.names import Inventory, unwrapped
from loaders.tensors.sources import Place, Source
from loaders.tensors.views import Joined, Reshaped

_FIELDS_THAT_NEED_MERGING = (
    "use_dora",
    "lora_bias",
    "trainable_token_indices",
    "velora_config",
    "monteclora_config",
)


class Pair(NamedTuple):
    """One weight's LoRA, which adds `scale * B @ A` to it.

    `a` and `b` are the keys of A, `[experts * rank, in]`, and of B, `[out, rank]` or `[out, rank, experts]`.
    """

    a: str
    b: str
    rank: int
    scale: float


@dataclass(frozen=True)
class Lora:
    pairs: Mapping[str, Pair]  # by the key of the weight that each changes
    source: Source  # the pairs' tensors
    copies: Mapping[str, str]  # PEFT's name for each key of `modules_to_save`, which are trained whole
    others: Mapping[str, Tensor]  # the adapter's other tensors, which only a save needs
    fields: Mapping[str, Any]  # of the adapter's config
    dropout: float

    @property
    def names(self) -> dict[str, str]:
        """PEFT's name, without its prefix, for each key that is trained."""
        names = {}
        for pair in self.pairs.values():
            names[pair.a] = pair.a
            names[pair.b] = pair.b
        return names | dict(self.copies)

    def fingerprint(self) -> tuple:
        return self.pairs, self.copies, self.dropout


def read_lora(adapter: Adapter, inventory: Inventory, unused: list[str]) -> Lora:
    """An adapter, to be kept apart. `unused` are patterns for the tensors that the model does not build."""
    _require_plain_lora(adapter)
    fields = adapter.config.fields
    targets = Targets(adapter, inventory, unused)
    pairs: dict[str, Pair] = {}
    places: dict[str, Place] = {}
    for lora in targets.loras():
        if key := targets.key(lora.weight):
            pairs[key], pair_places = _read_pair(targets, lora, key)
            places |= pair_places
    if not pairs:
        raise CheckpointError(f"{fields.where} targets no layer that this model has loaded")

    copies = {}
    trained_names = {stored_name for _, stored_name in places.values()}
    for name, stored_name in adapter.copies.items():
        if key := targets.key(name):
            copies[key] = unwrapped(stored_name)
            trained_names.add(stored_name)
    stored = adapter.stored
    others = {name: stored.read(name).clone() for name in stored.tensors if name not in trained_names}

    dropout = fields.number("lora_dropout", 0)
    if not 0 <= dropout < 1:
        raise fields.wrong("lora_dropout", "at least 0 and below 1")
    return Lora(
        pairs=pairs,
        source=Joined(places),
        copies=copies,
        others=others,
        fields=fields.fields,
        dropout=dropout,
    )


def require_pairs_alone(adapter: Adapter) -> None:
    """Refuse an adapter that replaces whole tensors of its base, which other requests still need."""
    if adapter.whole:
        raise _needs_merging_error(adapter, f"comes with whole tensors, {listing(adapter.whole, 3)}")


def _require_plain_lora(adapter: Adapter) -> None:
    fields = adapter.config.fields
    for name in _FIELDS_THAT_NEED_MERGING:
        if fields.get(name):
            raise _needs_merging_error(adapter, f"sets {name}")
    bias = fields.get("bias", default="none")
    if bias != "none":
        raise _needs_merging_error(adapter, f"sets bias={bias!r}")


def _read_pair(targets: Targets, lora: StoredLora, key: str) -> tuple[Pair, dict[str, Place]]:
    """The pair for the weight `key`, and where its two tensors are."""
    shape = targets.inventory.shapes[key]
    if len(shape) < 2 or lora.is_for_embedding:
        raise _needs_merging_error(targets.adapter, f"has a LoRA for {lora.layer}, which is no linear layer")
    experts = shape[-3] if len(shape) > 2 else 1
    outputs, inputs = shape[-2:]
    if key in targets.transposed_keys:
        outputs, inputs = inputs, outputs
    parts = targets.checked_parts(lora, outputs, inputs, experts)
    a_source, a_name = parts["A.weight"]
    b_source, b_name = parts["B.weight"]
    rank = int(targets.config.rank(lora.layer))
    if len(shape) == 3:
        b_source = Reshaped(b_source, b_name, (outputs, rank, experts))
    pair = Pair(a=unwrapped(a_name), b=unwrapped(b_name), rank=rank, scale=targets.config.scale(lora.layer))
    return pair, {pair.a: (a_source, a_name), pair.b: (b_source, b_name)}


def _needs_merging_error(adapter: Adapter, fault: str) -> CheckpointError:
    return CheckpointError(
        f"{adapter.folder.path / CONFIG} {fault}. Such an adapter cannot be kept apart from its base; "
        "zoo.load(base, adapter=folder) merges one"
    )
