"""What an adapter changes about the model that is built, besides the values of its weights."""

from collections.abc import Callable
from typing import Any

import torch

from loaders.formats import peft
from loaders.formats.peft import merge
from loaders.names import Inventory
from loaders.tensors.sources import Source
from parallel.mesh import Layout
from zoo.checkpoint import tasks
from zoo.checkpoint.quantization import schemes_by_key
from zoo.definition.blueprint import Blueprint
from zoo.definition.family import Family
from zoo.definition.network import Task

_BIAS_FLAGS = ("attention_bias", "mlp_bias")


class Adaptation:
    """`fields` is the config of the adapted model. `build` makes a family from a config.

    If the LoRAs stay `apart`, only the adapter's whole tensors change the base. Otherwise they are merged,
    into weights that are first rounded as `quantize` says.
    """

    def __init__(
        self,
        adapter: peft.Adapter,
        fields: dict[str, Any],
        build: Callable[[dict[str, Any]], Family],
        apart: bool,
        quantize: str | None = None,
    ) -> None:
        self._quantize = None if apart else quantize
        self.adapter, self.fields, self._build, self.apart = adapter, dict(fields), build, apart
        family = build(fields)
        ends = [f"{key}.weight" for key in (family.table_key, family.head_key)]
        # An adapter changes the embedding and the head each alone, so they cannot stay one weight.
        self.tied = ends if family.tied and adapter.changes(family.table_key, family.head_key) else []
        if self.tied:
            self.fields["tie_word_embeddings"] = False
        for name, stored in adapter.whole.items():
            is_table = family.naming.key(name, ends) == ends[0] and len(stored.shape) == 2
            if is_table and stored.shape[0] != family.vocabulary:
                self.fields = self._with(vocab_size=stored.shape[0])
        self.has_head = tasks.stored_value_task(family, adapter.whole) is not None
        self.new_biases = self._add_biases() if adapter.biased else []

    def architecture(self, base: str) -> str:
        """The class that PEFT puts the adapter on."""
        ending = self.adapter.config.classifier
        return tasks.with_ending(base, ending) if ending and self.has_head else base

    def merged(self, source: Source, blueprint: Blueprint) -> Source:
        family = blueprint.family
        unused = [*tasks.unused(family, blueprint.task.name), tasks.under(*family.value_keys)]
        return merge.merged(
            source,
            self.adapter,
            blueprint.inventory,
            unused=unused,
            tied=self.tied,
            new_biases=self.new_biases,
            loras=not self.apart,
            base_schemes=schemes_by_key(blueprint, self._quantize) if self._quantize else None,
        )

    def _add_biases(self) -> list[str]:
        """Switch on biases for the layers that `lora_bias` gives one. Returns the keys that this adds."""
        before = current = self._inventory(self.fields)
        for flag in _BIAS_FLAGS:
            trial = self._inventory(fields := self._with(**{flag: True}))
            biases = (f"{layer}.bias" for layer in self.adapter.biased)
            if any(trial.key(bias) and not current.key(bias) for bias in biases):
                self.fields, current = fields, trial
        return [key for key in current.shapes if key not in before.shapes]

    def _inventory(self, fields: dict[str, Any]) -> Inventory:
        family = self._build(fields)
        return Blueprint(family, Task(family.tasks[0]), torch.float32, Layout()).inventory

    def _with(self, **changes: Any) -> dict[str, Any]:
        """The config with changes to its language model."""
        if not isinstance(text := self.fields.get("text_config"), dict):
            return self.fields | changes
        repeated = {name: value for name, value in changes.items() if name in self.fields}
        return self.fields | repeated | {"text_config": text | changes}
