"""The files that are saved with the weights of a model or an adapter."""

import copy
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from loaders.files import companions
from loaders.files.folder import HeldFiles
from loaders.formats import peft, transformers
from loaders.formats.peft import trained_base
from loaders.formats.peft.lora import Lora
from zoo.checkpoint import precision
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.quantization import multiplies_integers
from zoo.checkpoint.saving.tokenizer import with_changes
from zoo.checkpoint.tasks import with_ending
from zoo.client.handle import Loaded
from zoo.definition.blueprint import Blueprint
from zoo.definition.family import transformers_config
from zoo.definition.network import Task


def require_files_to_save(
    checkpoint: Checkpoint, blueprint: Blueprint, generation_changes: Mapping[str, Any]
) -> None:
    """A model that was loaded offline must not be saved with defaults in place of the files that it lacks."""
    files, purpose = checkpoint.prompt_files, "training or saving"
    if blueprint.task.name == "generate":
        files.require_generation_config(generation_changes, purpose)
    if files.text and companions.present(files.text, companions.VOCABULARIES):
        files.text.require([*companions.TOKENIZER, *companions.TEMPLATES, *companions.PROCESSOR], purpose)


def model_files(
    loaded: Loaded, dtype: torch.dtype, quantization: Any, keeps_format: bool = True
) -> HeldFiles:
    """Every file of a whole model but its weights, which are saved in `dtype`.

    Unless the caller has chosen that `dtype`, the model `keeps_format`, and will compute as it does now.
    """
    checkpoint, task = loaded.checkpoint, loaded.blueprint.task
    fields = dict(checkpoint.fields if checkpoint.folder else checkpoint.kind.complete(checkpoint.fields))
    fields.setdefault("model_type", checkpoint.model_type)
    fields.pop("quantization_config", None)
    fields.pop(precision.FIELD, None)
    record = {}
    if keeps_format and dtype != loaded.blueprint.dtype:
        record["dtype"] = precision.dtype_name(loaded.blueprint.dtype)
    if quantization:
        fields["quantization_config"] = quantization
        if _activations(loaded) == "int8":
            record["activations"] = "int8"
    if record:
        fields[precision.FIELD] = record
    architecture = checkpoint.architecture if task.name == "value" else checkpoint.base_architecture
    decoder = "generate" in loaded.blueprint.family.tasks
    config = saved_config(fields, architecture, task, dtype, decoder)
    return HeldFiles(Path(), _companion_files(loaded) | {transformers.CONFIG: _json_bytes(config)})


def adapter_files(loaded: Loaded, lora: Lora) -> HeldFiles:
    """Every file of an adapter but its weights: all that it takes to run it as it was trained."""
    blueprint, address = loaded.blueprint, loaded.checkpoint.address
    assert loaded.as_base is not None
    base = replace(
        loaded.as_base,
        dtype=precision.dtype_name(blueprint.dtype),
        quantize=blueprint.rounds,
        activations=_activations(loaded),
    )
    name = revision = None
    # No address leads to weights that were changed after they were read, so each load must name the base.
    is_changed = loaded.checkpoint.has_merged_adapter or loaded.updated_keys - lora.names.keys()
    if address and not is_changed:
        revision = address.revision
        if address.subfolder or address.gguf_file:
            base = replace(
                base, repository=address.name, subfolder=address.subfolder, gguf_file=address.gguf_file
            )
        else:
            name = address.name
    files = _companion_files(loaded)
    files.pop(transformers.CONFIG, None)
    files[peft.CONFIG] = _json_bytes({**lora.fields, "base_model_name_or_path": name, "revision": revision})
    files[trained_base.FILE] = _json_bytes(base.document())
    return HeldFiles(Path(), files)


def _activations(loaded: Loaded) -> str | None:
    """What quantised weights are multiplied by, if the model has any."""
    if not loaded.blueprint.is_quantized:
        return None
    options = loaded.options
    is_integer = multiplies_integers(loaded.blueprint, options.activations, options.on_gpu, options.kernels)
    return "int8" if is_integer else "float"


def _companion_files(loaded: Loaded) -> dict[str, bytes]:
    """The tokenizer, templates, processor, modules and generation config, as the model uses them now."""
    checkpoint = loaded.checkpoint
    require_files_to_save(checkpoint, loaded.blueprint, loaded.generation_changes)
    files = dict(checkpoint.root.contents) if checkpoint.root else {}
    if loaded.tokenizer:
        files = with_changes(files, loaded.tokenizer)
    if loaded.blueprint.task.name == "generate":
        files[companions.GENERATION] = _json_bytes(loaded.generation)
    return files


def _json_bytes(document: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(document, indent=2, default=str)}\n".encode()


def saved_config(
    fields: Mapping[str, Any], architecture: str, task: Task, dtype: torch.dtype, decoder: bool
) -> dict[str, Any]:
    """`fields` for the tensors being saved, in a spelling that transformers 4 and 5 both read."""
    config = _respelt(fields, str(dtype).removeprefix("torch."))
    config.pop("transformers_weights", None)  # the weights have their usual names now
    if task.name == "value":
        if not architecture.endswith("Classification") or (task.fresh and decoder):
            # A decoder's head for whole sequences has no bias in transformers.
            unit = "Token" if task.bias and not task.fresh else "Sequence"
            architecture = with_ending(architecture, f"For{unit}Classification")
        if len(config.get("id2label") or ()) != task.labels:
            config["id2label"] = {str(label): f"LABEL_{label}" for label in range(task.labels)}
            config["label2id"] = {name: int(label) for label, name in config["id2label"].items()}
            config.pop("num_labels", None)
    config |= {"architectures": [architecture], transformers.VERSION_FIELD: transformers.VERSION}
    return transformers.stored_config(config)


def _respelt(fields: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    config = {
        name: _respelt(value, dtype) if name in ("text_config", "vision_config") and value else value
        for name, value in fields.items()
    }
    config |= {"dtype": dtype, "torch_dtype": dtype}
    if not (rope := config.get("rope_parameters")) or config.get("rope_scaling"):
        return config
    both = config | _older_rotary(rope)
    # Some models never had this older spelling, and transformers would misread it.
    return both if _rotary_as_read(both) == _rotary_as_read(config) else config


def _older_rotary(rope: Mapping[str, Any]) -> dict[str, Any]:
    scaling = dict(rope.get("full_attention", rope))
    older = {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    if local := rope.get("sliding_attention"):
        older["rope_local_base_freq"] = local.get("rope_theta")
    if scaling.get("rope_type", "default") != "default" or "mrope_section" in scaling:
        older["rope_scaling"] = scaling
    return older


def _rotary_as_read(config: Mapping[str, Any]) -> Any:
    """What transformers makes of a config's rotary fields, or None if it cannot read the config."""
    with warnings.catch_warnings(action="ignore"), suppress(Exception):  # its validators raise many types
        return transformers_config(config["model_type"])(**copy.deepcopy(config)).rope_parameters
    return None
