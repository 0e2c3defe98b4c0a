"""Merging an adapter into its base model's tensors as they are read."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.formats.peft.adapter import Adapter
from loaders.formats.peft.merged_tensors import (
    LoraBias,
    LoraStack,
    LoraWeight,
    Place,
    TokenRows,
    TransposedLoraStack,
    TransposedLoraWeight,
)
from loaders.formats.peft.targets import Targets
from loaders.names import Inventory, unwrapped
from loaders.quantized.layer import Scheme
from loaders.quantized.rounding import rounded
from loaders.tensors.sources import InMemory, Joined, Sliced, Source, Stored, Transposed
from parallel.placement import Index, as_index


def merged(
    source: Source,
    adapter: Adapter,
    inventory: Inventory,
    *,
    unused: Iterable[str] = (),
    tied: Collection[str] = (),
    new_biases: Collection[str] = (),
    loras: bool = True,
    base_schemes: Mapping[str, Scheme] | None = None,
) -> Joined:
    """`source` with `adapter` merged into it, tensors that the model does not build included.

    The adapter may change a tensor that neither has only if that matches a pattern in `unused`. The keys
    `tied` are one weight in `source` and two in the model. `new_biases` are keys that start at zero.
    Without `loras`, only the adapter's whole tensors are taken. If it was trained on weights that were
    quantised while loading, `base_schemes` gives the base those values again.
    """
    merge = _Merge(source, adapter, inventory, list(unused), tied)
    if base_schemes:
        merge.round_base(base_schemes)
    zeros = InMemory({key: torch.zeros(inventory.shapes[key]) for key in new_biases})
    merge.places |= {key: (zeros, key) for key in new_biases}
    merge.replace_whole()
    merge.replace_token_rows()
    if loras:
        merge.add_loras()
    return Joined({merge.names.get(key, key): place for key, place in merge.places.items()})


class _Values(Source):
    """Quantised tensors as plain ones, so that they are not kept packed."""

    def __init__(self, source: Source) -> None:
        self.source, self.tensors = source, source.tensors

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self.source.read(name, index)


class _Merge(Targets):
    """`places` has each tensor by key. `names` are what the base calls them."""

    def __init__(
        self, source: Source, adapter: Adapter, inventory: Inventory, unused: list[str], tied: Collection[str]
    ) -> None:
        super().__init__(adapter, inventory, unused, tied)
        self.names: dict[str, str] = {}
        for name in source.tensors:
            key = inventory.naming.key(name, self.keys) or unwrapped(name)
            if self.names.setdefault(key, name) != name:
                raise CheckpointError(
                    f"the checkpoint has both {self.names[key]} and {name}, which are one weight"
                )
        self.keys |= self.names.keys()
        self.places: dict[str, Place] = {key: (source, name) for key, name in self.names.items()}
        if place := next((self.places[key] for key in tied if key in self.places), None):
            self.places = dict.fromkeys(tied, place) | self.places
        for key in inventory.transposed_stacks(
            {key: source.tensors[name].shape for key, name in self.names.items()}
        ):
            self.places[key] = (Transposed(source, self.names[key]), self.names[key])

    def round_base(self, schemes: Mapping[str, Scheme]) -> None:
        values = _Values(rounded(Joined(self.places), schemes, self.inventory))
        self.places |= {key: (values, key) for key in self.places.keys() & schemes.keys()}

    def replace_whole(self) -> None:
        for tensors, shared in (self.adapter.originals, True), (self.adapter.copies, self.config.ties):
            found = {key: (self.adapter.stored, tensors[name]) for name in tensors if (key := self.key(name))}
            self.places |= self._with_tied(found) if shared else found

    def replace_token_rows(self) -> None:
        layers = {key: layer for layer in self.adapter.token_rows if (key := self.key(f"{layer}.weight"))}
        for key, layer in self._with_tied(layers).items():
            rows, values = self.config.token_rows(layer), self.adapter.token_rows[layer]
            count, width = self._stored(key).shape
            if not all(0 <= row < count for row in rows):
                raise self.config.fields.wrong("trainable_token_indices", f"below {count}")
            self.expect(values, (len(rows), width))
            self.places[key] = TokenRows(self.places[key], rows, (self.adapter.stored, values)).place

    def add_loras(self) -> None:
        for name, layer, parts in self.loras():
            self._add(name, layer, parts)

    def _add(self, name: str, layer: str, parts: Mapping[str, str]) -> None:
        """Add a LoRA to the tensor `name`. `layer` is what the config's patterns know it by."""
        if (key := self.key(name)) is None:
            return
        self._unstack(key)
        if key in self.stacks:
            self._add_to_experts(key, layer, parts)
            return
        stored = self._stored(key)
        if key not in self.inventory.shapes and not stored.is_plain:
            return  # it is quantised, and never read
        if key in self.lone_stacks:
            self._add_to_stack(key, layer, parts)
            return
        if len(stored.shape) != 2:
            raise CheckpointError(f"the adapter has a LoRA for {layer}, which is not a matrix")
        kind = TransposedLoraWeight if key in self.transposed or "embedding_A" in parts else LoraWeight
        outputs, inputs = stored.shape[::-1] if kind.transposed else stored.shape
        factors, scale = self.factors(layer, parts, outputs, inputs), self.config.scale(layer)
        self.places[key] = kind(self.places[key], factors, scale).place
        if "B.bias" in factors and (bias := self.key(f"{layer}.bias")):
            self._stored(bias)
            self.places[bias] = LoraBias(self.places[bias], factors, scale).place

    def _add_to_stack(self, key: str, layer: str, parts: Mapping[str, str]) -> None:
        experts, *sides = self.inventory.shapes[key]
        kind = TransposedLoraStack if key in self.transposed else LoraStack
        outputs, inputs = sides[::-1] if kind.transposed else sides
        factors = self.factors(layer, parts, outputs, inputs, experts)
        self.places[key] = kind(self.places[key], factors, self.config.scale(layer)).place

    def _add_to_experts(self, stack: str, layer: str, parts: Mapping[str, str]) -> None:
        """A has each expert's rows together, and B has the experts' columns interleaved."""
        experts, outputs, inputs = self.inventory.shapes[stack]
        factors, rank = self.factors(layer, parts, outputs, inputs, experts), int(self.config.rank(layer))
        (source, a), (_, b) = factors["A.weight"], factors["B.weight"]
        for key, region in self.stacks[stack].items():
            expert, rows, _ = as_index(region.box)
            assert isinstance(expert, int)
            own = {
                "A.weight": (Sliced(source, a, (slice(expert * rank, (expert + 1) * rank),)), a),
                "B.weight": (Sliced(source, b, (rows, slice(expert, None, experts))), b),
            }
            self._stored(key)
            self.places[key] = LoraWeight(self.places[key], own, self.config.scale(layer)).place

    def _unstack(self, key: str) -> None:
        """If `key` is, or lies in, a stored stack of experts, give each expert there a tensor of its own."""
        if key in self.places and key not in self.stacks:
            return
        for stack, regions in self.stacks.items():
            if stack in self.places and (key == stack or key in regions):
                source, name = self.places.pop(stack)
                if source.tensors[name].shape != self.inventory.shapes[stack]:
                    raise CheckpointError(f"{name} does not have the shape that the config gives")
                self.places |= {
                    own: (Sliced(source, name, as_index(at.box)), name) for own, at in regions.items()
                }

    def _with_tied(self, by_key: dict) -> dict:
        """A change to one end of a tied weight goes to the other too, unless that has its own."""
        shared = [by_key[key] for key in self.tied if key in by_key]
        return dict.fromkeys(self.tied, shared[0]) | by_key if shared else by_key

    def _stored(self, key: str) -> Stored:
        if key not in self.places:
            raise CheckpointError(f"the checkpoint lacks {key}")
        source, name = self.places[key]
        return source.tensors[name]
