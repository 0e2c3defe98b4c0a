"""Which of a model's tensors an adapter's tensors are for."""

import re
from collections.abc import Collection, Iterator, Mapping

from loaders.errors import CheckpointError
from loaders.formats.peft.adapter import _WRAPPER, Adapter
from loaders.formats.peft.merged_tensors import Place
from loaders.names import Inventory, listing
from parallel.placement import Region


class Targets:
    """Which of a model's tensors an adapter's are for. `unused` and `tied` are as in `peft_merge.merged`."""

    def __init__(
        self, adapter: Adapter, inventory: Inventory, unused: list[str], tied: Collection[str] = ()
    ) -> None:
        self.adapter, self.config, self.inventory = adapter, adapter.config, inventory
        self.unused, self.tied = unused, tied
        self.keys = {*inventory.shapes, *tied}
        self.transposed = {form.key for forms in inventory.needs for form in forms if form.transposed}
        # For each stack of experts, each expert's own key and its region of the stack.
        self.stacks: dict[str, dict[str, Region]] = {}
        for own, *others in inventory.needs:
            for stack in (form for form in others if len(form.box) == 3):
                self.stacks.setdefault(stack.key, {})[own.key] = stack
        # Those whose experts have no keys of their own, in the model's order.
        self.lone_stacks = list(dict.fromkeys(own.key for own, *_ in inventory.needs if len(own.box) == 3))

    def loras(self) -> Iterator[tuple[str, str, Mapping[str, str]]]:
        """For each LoRA: the tensor that it changes, what the config's patterns know it by, and its parts."""
        skipped = []
        for wrapped, parts in self.adapter.loras.items():
            layer = _WRAPPER.sub("", wrapped)
            if parameter := self._parameter(wrapped, layer):
                yield parameter, parameter, parts
            elif self.config.targets(layer) or (
                self.config.ties and self.key(f"{layer}.weight") in self.tied
            ):
                yield f"{layer}.weight", layer, parts
            else:
                skipped.append(layer)
        if skipped:
            raise CheckpointError(
                f"{self.config.fields.where} does not target {listing(skipped)}, though the adapter has "
                "tensors for them; mend its target_modules, or remove the tensors that are not to be used"
            )

    def factors(
        self, layer: str, parts: Mapping[str, str], outputs: int, inputs: int, experts: int = 1
    ) -> dict[str, Place]:
        """A layer's tensors, checked, with an embedding's named as a linear layer's are."""
        parts = {re.sub(r"embedding_(.)", r"\1.weight", part): name for part, name in parts.items()}
        rank = self.config.rank(layer) * experts
        shapes: dict[str, tuple[float, ...]] = {"A.weight": (rank, inputs), "B.weight": (outputs, rank)}
        if self.config.dora:
            shapes["magnitude_vector"] = (outputs,)
        if self.config.lora_bias:
            shapes["B.bias"] = (outputs,)
        if parts.keys() != shapes.keys() or not rank:
            raise CheckpointError(
                f"the adapter has {listing(sorted(parts))} for {layer}, "
                f"but its config gives {listing(sorted(shapes))}"
            )
        for part, name in parts.items():
            self.expect(name, shapes[part])
        return {part: (self.adapter.stored, name) for part, name in parts.items()}

    def key(self, name: str) -> str | None:
        key = self.inventory.naming.key(name, self.keys)
        if key is None and not any(re.search(pattern, name) for pattern in self.unused):
            raise CheckpointError(
                f"the adapter in {self.adapter.folder.path} changes {name}, which the model does not have"
            )
        return key

    def expect(self, name: str, shape: tuple[float, ...]) -> None:
        stored = self.adapter.stored.tensors[name]
        if stored.shape != shape or not stored.is_plain:
            raise CheckpointError(
                f"the adapter's {name} is {stored.dtype} of shape {list(stored.shape)}, "
                f"but the configs give floating-point values of shape {list(shape)}"
            )

    def _parameter(self, wrapped: str, layer: str) -> str | None:
        """Which of `target_parameters` a LoRA is for. Each wraps its module, the first innermost."""
        names = [f"{layer}.{target.rpartition('.')[2]}" for target in self.config.parameters]
        targeted = filter(self.config.targets_parameter, names)
        keys = {key: name for name in targeted if (key := self.inventory.naming.key(name, self.keys))}
        if len(keys) > 1:
            keys = {key: keys[key] for key in (*self.stacks, *self.lone_stacks) if key in keys}
        outermost_first = list(keys.values())[::-1]
        depth = wrapped.count(".base_layer")
        return outermost_first[depth] if depth < len(outermost_first) else None
