"""The files that are saved beside the weights of a model or an adapter."""

import json
from collections.abc import Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from loaders.files import companions
from loaders.files.folder import InMemoryFiles
from loaders.formats import peft, transformers
from loaders.formats.peft import trained_base
from loaders.formats.peft.lora import Lora
from zoo.checkpoint import precision
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.quantization import multiplies_integers
from zoo.checkpoint.saving.config import saved_config
from zoo.checkpoint.saving.tokenizer import with_tokenizer_changes
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.text.tokenization.tokenizer import Tokenizer


class SavedFiles:
    """`tokenizer` and `generation` are the model's own, and a save writes them as they are at that time."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        blueprint: Blueprint,
        options: RankOptions,
        tokenizer: Tokenizer | None,
        generation: Mapping[str, Any],
    ) -> None:
        self._checkpoint = checkpoint
        self._blueprint = blueprint
        self._options = options
        self._tokenizer = tokenizer
        self._generation = generation
        # These two are read now, since the checkpoint's folder may be gone by the time of a save.
        self._loaded_files = checkpoint.root.contents if checkpoint.root else {}
        self._base_record = checkpoint.as_base() if blueprint.lora else None

    def require_complete(self) -> None:
        """A model that was loaded offline must not be saved with defaults in place of the files it lacks."""
        files = self._checkpoint.prompt_files
        purpose = "training or saving"
        if self._blueprint.task.name == "generate":
            files.require_generation_config(self._checkpoint.generation_changes, purpose)
        if files.text and companions.present(files.text, companions.VOCABULARIES):
            files.text.require([*companions.TOKENIZER, *companions.TEMPLATES, *companions.PROCESSOR], purpose)

    def for_model(self, dtype: torch.dtype, quantization_config: Any, keeps_precision: bool) -> InMemoryFiles:
        """Every file of a whole model but its weights, which are saved in `dtype`.

        If it `keeps_precision`, the saved model will compute in this model's dtype, whatever `dtype` is.
        """
        checkpoint = self._checkpoint
        blueprint = self._blueprint
        is_random = checkpoint.folder is None
        fields = dict(checkpoint.kind.complete(checkpoint.fields) if is_random else checkpoint.fields)
        fields.setdefault("model_type", checkpoint.model_type)
        fields.pop("quantization_config", None)
        fields.pop(precision.FIELD, None)

        precision_record = {}
        if keeps_precision and dtype != blueprint.dtype:
            precision_record["dtype"] = precision.dtype_name(blueprint.dtype)
        if quantization_config:
            fields["quantization_config"] = quantization_config
            if self._activations() == "int8":
                precision_record["activations"] = "int8"
        if precision_record:
            fields[precision.FIELD] = precision_record

        has_value_head = blueprint.task.name == "value"
        architecture = checkpoint.architecture if has_value_head else checkpoint.base_architecture
        is_decoder = "generate" in blueprint.family.tasks
        config = saved_config(fields, architecture, blueprint.task, dtype, is_decoder)
        return InMemoryFiles(Path(), self._companion_files() | {transformers.CONFIG: _json_bytes(config)})

    def for_adapter(self, lora: Lora, updated_keys: Set[str]) -> InMemoryFiles:
        """Every file of an adapter but its weights: all that it takes to run it as it was trained.

        `updated_keys` are those of the weights that have been replaced since loading.
        """
        assert self._base_record is not None
        base = replace(
            self._base_record,
            dtype=precision.dtype_name(self._blueprint.dtype),
            quantize=self._blueprint.rounds,
            activations=self._activations(),
        )
        base_fields: dict[str, Any] = {"base_model_name_or_path": None, "revision": None}
        # No address leads to weights that were changed after they were read, so each load must name the base.
        address = self._checkpoint.address
        is_base_changed = self._checkpoint.has_merged_adapter or updated_keys - lora.names.keys()
        if address and not is_base_changed:
            base_fields["revision"] = address.revision
            if address.subfolder or address.gguf_file:
                # PEFT's config cannot say this, and its name alone would lead PEFT to other weights.
                base = replace(
                    base, repository=address.name, subfolder=address.subfolder, gguf_file=address.gguf_file
                )
            else:
                base_fields["base_model_name_or_path"] = address.name

        files = self._companion_files()
        files.pop(transformers.CONFIG, None)
        files[peft.CONFIG] = _json_bytes({**lora.fields, **base_fields})
        files[trained_base.FILE] = _json_bytes(base.document())
        return InMemoryFiles(Path(), files)

    def _activations(self) -> str | None:
        """What quantised weights are multiplied by, if the model has any."""
        if not self._blueprint.is_quantized:
            return None
        options = self._options
        is_integer = multiplies_integers(
            self._blueprint, options.activations, options.any_on_gpu, options.kernels
        )
        return "int8" if is_integer else "float"

    def _companion_files(self) -> dict[str, bytes]:
        """The tokenizer, templates, processor, modules and generation config, as the model uses them now."""
        self.require_complete()
        files = dict(self._loaded_files)
        if self._tokenizer:
            files = with_tokenizer_changes(files, self._tokenizer)
        if self._blueprint.task.name == "generate":
            files[companions.GENERATION] = _json_bytes(self._generation)
        return files


def _json_bytes(document: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(document, indent=2, default=str)}\n".encode()
