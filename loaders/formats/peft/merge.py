"""Merging an adapter into its base model's tensors as they are read."""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.formats.peft.adapter import Adapter
from loaders.formats.peft.merged_tensors import LoraBias, LoraStack, LoraWeight, TokenRows
from loaders.formats.peft.targets import StoredLora, Targets
from loaders.names import Inventory, duplicate_weight_error, unwrapped
from loaders.quantized.layer import Scheme
from loaders.quantized.rounding import rounded
from loaders.tensors.sources import InMemory, Place, Source, Stored
from loaders.tensors.views import Joined, Sliced, Transposed
from parallel.placement import Index, as_index

T = TypeVar("T")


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

    - `unused`: patterns for the tensors that the adapter may change though neither the model nor `source`
      has them.
    - `tied`: keys that are one weight in `source` and two in the model.
    - `new_biases`: keys that `source` lacks, and that start at zero.
    - `loras`: if False, only the adapter's whole tensors and token rows are taken.
    - `base_schemes`: how the base was quantised while loading when the adapter was trained on it. The base
      is given those rounded values again.
    """
    merge = _Merge(source, adapter, inventory, list(unused), tied)
    if base_schemes:
        merge.round_base(base_schemes)
    merge.add_zero_biases(new_biases)
    merge.replace_whole_tensors()
    merge.replace_token_rows()
    if loras:
        merge.add_loras()
    return merge.result()


class _Dequantized(Source):
    """Shows quantised tensors as plain ones, so that the loader does not keep them packed."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.tensors = source.tensors

    def read(self, name: str, index: Index = ()) -> Tensor:
        return self.source.read(name, index)


class _Merge(Targets):
    """A merge under way. Each step replaces some of `places` with views of changed tensors."""

    def __init__(
        self, source: Source, adapter: Adapter, inventory: Inventory, unused: list[str], tied: Collection[str]
    ) -> None:
        super().__init__(adapter, inventory, unused, tied)
        self.base_names: dict[str, str] = {}  # what the base's checkpoint calls each key
        for name in source.tensors:
            key = inventory.naming.key(name, self.keys) or unwrapped(name)
            if key in self.base_names:
                raise duplicate_weight_error(self.base_names[key], name)
            self.base_names[key] = name
        self.keys |= self.base_names.keys()
        self.places: dict[str, Place] = {key: (source, name) for key, name in self.base_names.items()}
        self.places = self._shared_with_tied(self.places)
        shapes = {key: source.tensors[name].shape for key, name in self.base_names.items()}
        for key in inventory.transposed_stacks(shapes):
            name = self.base_names[key]
            self.places[key] = (Transposed(source, name), name)

    def round_base(self, schemes: Mapping[str, Scheme]) -> None:
        values = _Dequantized(rounded(Joined(self.places), schemes, self.inventory))
        for key in self.places.keys() & schemes.keys():
            self.places[key] = (values, key)

    def add_zero_biases(self, keys: Collection[str]) -> None:
        zeros = InMemory({key: torch.zeros(self.inventory.shapes[key]) for key in keys})
        for key in keys:
            self.places[key] = (zeros, key)

    def replace_whole_tensors(self) -> None:
        self.places |= self._shared_with_tied(self._adapter_places(self.adapter.originals))
        copies = self._adapter_places(self.adapter.copies)
        if self.config.keeps_weights_tied:
            copies = self._shared_with_tied(copies)
        self.places |= copies

    def replace_token_rows(self) -> None:
        layers = {}
        for layer in self.adapter.token_rows:
            if key := self.key(f"{layer}.weight"):
                layers[key] = layer
        for key, layer in self._shared_with_tied(layers).items():
            rows = self.config.token_rows(layer)
            row_count, width = self._require_stored(key).shape
            if not all(0 <= row < row_count for row in rows):
                raise self.config.fields.wrong("trainable_token_indices", f"below {row_count}")
            stored_name = self.adapter.token_rows[layer]
            self.require_shape(stored_name, (len(rows), width))
            self.places[key] = TokenRows(self.places[key], rows, (self.adapter.stored, stored_name)).place

    def add_loras(self) -> None:
        for lora in self.loras():
            if key := self.key(lora.weight):
                self._add_lora(key, lora)

    def result(self) -> Joined:
        """The merged tensors, under the names that the base has for them."""
        return Joined({self.base_names.get(key, key): place for key, place in self.places.items()})

    def _add_lora(self, key: str, lora: StoredLora) -> None:
        self._unstack(key)
        if key in self.stacks:
            self._add_to_experts(key, lora)
            return
        stored = self._require_stored(key)
        if key not in self.inventory.shapes and not stored.is_plain:
            return  # the tensor is quantised, and the model never reads it
        if key in self.lone_stacks:
            self._add_to_lone_stack(key, lora)
        else:
            self._add_to_matrix(key, lora, stored.shape)

    def _add_to_matrix(self, key: str, lora: StoredLora, shape: tuple[int, ...]) -> None:
        if len(shape) != 2:
            raise CheckpointError(f"the adapter has a LoRA for {lora.layer}, which is not a matrix")
        is_transposed = key in self.transposed_keys or lora.is_for_embedding
        outputs, inputs = reversed(shape) if is_transposed else shape
        parts = self.checked_parts(lora, outputs, inputs)
        scale = self.config.scale(lora.layer)
        self.places[key] = LoraWeight(self.places[key], parts, scale, is_transposed).place
        if "B.bias" not in parts:
            return
        if bias_key := self.key(f"{lora.layer}.bias"):
            self._require_stored(bias_key)
            self.places[bias_key] = LoraBias(self.places[bias_key], parts, scale).place

    def _add_to_lone_stack(self, key: str, lora: StoredLora) -> None:
        experts, outputs, inputs = self.inventory.shapes[key]
        is_transposed = key in self.transposed_keys
        if is_transposed:
            outputs, inputs = inputs, outputs
        parts = self.checked_parts(lora, outputs, inputs, experts)
        scale = self.config.scale(lora.layer)
        self.places[key] = LoraStack(self.places[key], parts, scale, is_transposed).place

    def _add_to_experts(self, stack_key: str, lora: StoredLora) -> None:
        """Give each expert's tensor its share of a LoRA that PEFT made for the whole stack."""
        experts, outputs, inputs = self.inventory.shapes[stack_key]
        parts = self.checked_parts(lora, outputs, inputs, experts)
        a_source, a_name = parts["A.weight"]
        b_source, b_name = parts["B.weight"]
        rank = int(self.config.rank(lora.layer))
        scale = self.config.scale(lora.layer)
        for key, region in self.stacks[stack_key].items():
            expert, rows, _ = as_index(region.box)
            assert isinstance(expert, int)
            # A has each expert's rows together, and B has the experts' columns interleaved.
            a_index = (slice(expert * rank, (expert + 1) * rank),)
            b_index = (rows, slice(expert, None, experts))
            expert_parts = {
                "A.weight": (Sliced(a_source, a_name, a_index), a_name),
                "B.weight": (Sliced(b_source, b_name, b_index), b_name),
            }
            self._require_stored(key)
            self.places[key] = LoraWeight(self.places[key], expert_parts, scale).place

    def _unstack(self, key: str) -> None:
        """If `key` is, or lies in, a stored stack of experts, give each expert there a tensor of its own."""
        if key in self.places and key not in self.stacks:
            return
        for stack_key, regions in self.stacks.items():
            if stack_key in self.places and (key == stack_key or key in regions):
                source, name = self.places.pop(stack_key)
                if source.tensors[name].shape != self.inventory.shapes[stack_key]:
                    raise CheckpointError(f"{name} does not have the shape that the config gives")
                for expert_key, region in regions.items():
                    self.places[expert_key] = (Sliced(source, name, as_index(region.box)), name)

    def _adapter_places(self, stored_names: Mapping[str, str]) -> dict[str, Place]:
        """Where the adapter has whole tensors, by key. Those that nothing reads are left out."""
        places = {}
        for name, stored_name in stored_names.items():
            if key := self.key(name):
                places[key] = (self.adapter.stored, stored_name)
        return places

    def _shared_with_tied(self, by_key: dict[str, T]) -> dict[str, T]:
        """Give the entry for one end of a tied weight to the other end too, unless that has its own."""
        for key in self.tied:
            if key in by_key:
                return dict.fromkeys(self.tied, by_key[key]) | by_key
        return by_key

    def _require_stored(self, key: str) -> Stored:
        if key not in self.places:
            raise CheckpointError(f"the checkpoint lacks {key}")
        source, name = self.places[key]
        return source.tensors[name]
