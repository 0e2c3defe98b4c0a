"""Which of a model's tensors an adapter's tensors are for."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from loaders.errors import CheckpointError, listing
from loaders.formats.peft.adapter import Adapter, without_layer_wrappers
from loaders.names import Inventory
from loaders.tensors.sources import Place
from parallel.placement import Region


class StoredLora(NamedTuple):
    """One of an adapter's LoRAs."""

    weight: str  # the name of the base's tensor that it changes
    layer: str  # the name that the config's patterns know it by
    parts: Mapping[str, str]  # for each part, such as "A.weight", the name of the adapter's tensor

    @property
    def is_for_embedding(self) -> bool:
        return "embedding_A" in self.parts


class Targets:
    """Finds the model's key for each tensor that an adapter changes, and checks the adapter's shapes.

    The adapter may change a tensor that the model lacks only if its name matches a pattern in `unused`.
    The keys `tied` are one weight in the base's checkpoint and two in the model.
    """

    def __init__(
        self, adapter: Adapter, inventory: Inventory, unused: list[str], tied: Collection[str] = ()
    ) -> None:
        self.adapter = adapter
        self.config = adapter.config
        self.inventory = inventory
        self.unused = unused
        self.tied = tied
        self.keys = {*inventory.shapes, *tied}
        self.transposed_keys = inventory.transposed_keys
        # For each stack of experts that have keys of their own, each expert's region of the stack by its key.
        self.stacks: dict[str, dict[str, Region]] = {}
        # The stacks whose experts have no keys of their own, in the model's order.
        self.lone_stacks: list[str] = []
        for usual, *others in inventory.needs:
            if len(usual.box) == 3 and usual.key not in self.lone_stacks:
                self.lone_stacks.append(usual.key)
            for form in others:
                if len(form.box) == 3:
                    self.stacks.setdefault(form.key, {})[usual.key] = form

    def loras(self) -> Iterator[StoredLora]:
        """The adapter's LoRAs. Raises at the end if its config leaves any of them out."""
        untargeted = []
        for wrapped_layer, parts in self.adapter.loras.items():
            layer = without_layer_wrappers(wrapped_layer)
            if parameter := self._targeted_parameter(wrapped_layer, layer):
                yield StoredLora(weight=parameter, layer=parameter, parts=parts)
            elif self.config.targets(layer) or self._is_kept_tied(layer):
                yield StoredLora(weight=f"{layer}.weight", layer=layer, parts=parts)
            else:
                untargeted.append(layer)
        if untargeted:
            raise CheckpointError(
                f"{self.config.fields.where} does not target {listing(untargeted)}, though the adapter has "
                "tensors for them; mend its target_modules, or remove the tensors that are not to be used"
            )

    def checked_parts(
        self, lora: StoredLora, outputs: int, inputs: int, experts: int = 1
    ) -> dict[str, Place]:
        """A LoRA's tensors by part, once they fit the configs. An embedding's get a linear layer's names."""
        parts = {re.sub(r"embedding_(.)", r"\1.weight", part): name for part, name in lora.parts.items()}
        rank = self.config.rank(lora.layer) * experts
        shapes: dict[str, tuple[float, ...]] = {"A.weight": (rank, inputs), "B.weight": (outputs, rank)}
        if self.config.uses_dora:
            shapes["magnitude_vector"] = (outputs,)
        if self.config.has_lora_bias:
            shapes["B.bias"] = (outputs,)
        if parts.keys() != shapes.keys() or not rank:
            raise CheckpointError(
                f"the adapter has {listing(sorted(parts))} for {lora.layer}, "
                f"but its config gives {listing(sorted(shapes))}"
            )
        for part, name in parts.items():
            self.require_shape(name, shapes[part])
        return {part: (self.adapter.stored, name) for part, name in parts.items()}

    def key(self, name: str) -> str | None:
        """The model's key for a tensor that the adapter changes, or None if the model does not build it."""
        key = self.inventory.naming.key(name, self.keys)
        if key is None and not any(re.search(pattern, name) for pattern in self.unused):
            raise CheckpointError(
                f"the adapter in {self.adapter.folder.path} changes {name}, which the model does not have"
            )
        return key

    def require_shape(self, name: str, shape: tuple[float, ...]) -> None:
        stored = self.adapter.stored.tensors[name]
        if stored.shape != shape or not stored.is_plain:
            raise CheckpointError(
                f"the adapter's {name} is {stored.dtype} of shape {list(stored.shape)}, "
                f"but the configs give floating-point values of shape {list(shape)}"
            )

    def _is_kept_tied(self, layer: str) -> bool:
        """With `ensure_weight_tying`, PEFT also gives a LoRA to the other end of a targeted tied weight."""
        return self.config.keeps_weights_tied and self.key(f"{layer}.weight") in self.tied

    def _targeted_parameter(self, wrapped_layer: str, layer: str) -> str | None:
        """Which of `target_parameters` a LoRA is for, if any.

        PEFT wraps a module once for each of its targeted parameters, the first innermost. The number of
        wrappers in the LoRA's name therefore tells the parameter.
        """
        names_by_key = {}
        for target in self.config.target_parameters:
            name = f"{layer}.{target.rpartition('.')[2]}"
            if self.config.targets_parameter(name):
                key = self.inventory.naming.key(name, self.keys)
                if key:
                    names_by_key[key] = name
        if len(names_by_key) > 1:
            model_order = (*self.stacks, *self.lone_stacks)
            names_by_key = {key: names_by_key[key] for key in model_order if key in names_by_key}
        outermost_first = list(reversed(names_by_key.values()))
        depth = wrapped_layer.count(".base_layer")
        return outermost_first[depth] if depth < len(outermost_first) else None
