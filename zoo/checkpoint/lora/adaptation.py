"""What an adapter changes about its base model: the config that the model is built from, and the tensors."""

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
    """An adapter on the base whose config is `base_fields`. `fields` is the config of the adapted model.

    If it `keeps_loras_apart`, only the adapter's whole tensors change the base. Otherwise the LoRAs are
    merged too, into weights that are first quantised as `quantize` says.
    """

    def __init__(
        self,
        adapter: peft.Adapter,
        base_fields: dict[str, Any],
        *,
        build_family: Callable[[dict[str, Any]], Family],
        keeps_loras_apart: bool,
        quantize: str | None,
    ) -> None:
        self.adapter = adapter
        self.fields = dict(base_fields)
        self._build_family = build_family
        self._keeps_loras_apart = keeps_loras_apart
        self._quantize = None if keeps_loras_apart else quantize

        base = build_family(base_fields)
        self.has_value_head = tasks.stored_value_task(base, adapter.whole) is not None
        self.untied_keys = self._untie_embeddings(base)
        self._resize_vocabulary(base)
        self._new_bias_keys = self._add_biases()

    def architecture(self, base_architecture: str) -> str:
        """The class that PEFT puts the adapter on."""
        ending = self.adapter.config.classifier
        if ending and self.has_value_head:
            return tasks.with_ending(base_architecture, ending)
        return base_architecture

    def merged(self, source: Source, blueprint: Blueprint) -> Source:
        """The base's tensors in `source`, as the adapter changes them."""
        return merge.merged(
            source,
            self.adapter,
            blueprint.inventory,
            unused=tasks.unused_in_adapter(blueprint.family, blueprint.task.name),
            tied=self.untied_keys,
            new_biases=self._new_bias_keys,
            loras=not self._keeps_loras_apart,
            base_schemes=schemes_by_key(blueprint, self._quantize) if self._quantize else None,
        )

    def _untie_embeddings(self, base: Family) -> list[str]:
        """Untie the embedding and the head if the adapter changes either. Returns their keys if it does."""
        if not (base.tied and self.adapter.changes(base.table_key, base.head_key)):
            return []
        self.fields["tie_word_embeddings"] = False
        return _table_and_head_keys(base)

    def _resize_vocabulary(self, base: Family) -> None:
        """Take the vocabulary's size from the adapter's embedding, since training may have added tokens."""
        table_key, head_key = _table_and_head_keys(base)
        for name, stored in self.adapter.whole.items():
            is_table = base.naming.key(name, [table_key, head_key]) == table_key and len(stored.shape) == 2
            if is_table and stored.shape[0] != base.vocabulary:
                self.fields = _with_text_changes(self.fields, {"vocab_size": stored.shape[0]})

    def _add_biases(self) -> list[str]:
        """Switch on biases for the layers that `lora_bias` gives one. Returns the keys that this adds."""
        needed = [f"{layer}.bias" for layer in self.adapter.biased]
        if not needed:
            return []
        original = self._inventory(self.fields)
        current = original
        # Which layers a flag covers depends on the family, so each flag is tried.
        for flag in _BIAS_FLAGS:
            trial_fields = _with_text_changes(self.fields, {flag: True})
            trial = self._inventory(trial_fields)
            if any(trial.key(bias) and not current.key(bias) for bias in needed):
                self.fields = trial_fields
                current = trial
        return [key for key in current.shapes if key not in original.shapes]

    def _inventory(self, fields: dict[str, Any]) -> Inventory:
        family = self._build_family(fields)
        return Blueprint(family, Task(family.tasks[0]), torch.float32, Layout()).inventory


def _table_and_head_keys(family: Family) -> list[str]:
    return [f"{family.table_key}.weight", f"{family.head_key}.weight"]


def _with_text_changes(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A config with changes to its language model, whose fields may be in `text_config` or in both places."""
    text_config = fields.get("text_config")
    if not isinstance(text_config, dict):
        return fields | changes
    outer_changes = {name: value for name, value in changes.items() if name in fields}
    return fields | outer_changes | {"text_config": text_config | changes}
