"""The files that are saved with the weights of a model or an adapter."""

import copy
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from loaders.folder import HeldFiles
from loaders.formats import peft, transformers
from loaders.lora import Lora
from zoo.api.handle import Loaded
from zoo.definition.family import transformers_config
from zoo.definition.network import Task
from zoo.loading.tasks import with_ending


def model_files(loaded: Loaded, dtype: torch.dtype, quantization: Any) -> HeldFiles:
    """Every file of a whole model but its weights, which are saved in `dtype`."""
    checkpoint, task = loaded.checkpoint, loaded.blueprint.task
    fields = dict(checkpoint.fields if checkpoint.folder else checkpoint.kind.complete(checkpoint.fields))
    fields.setdefault("model_type", checkpoint.model_type)
    fields.pop("quantization_config", None)
    fields |= {"quantization_config": quantization} if quantization else {}
    architecture = checkpoint.architecture if task.name == "value" else checkpoint.base_architecture
    decoder = "generate" in loaded.blueprint.family.tasks
    documents = {"config.json": saved_config(fields, architecture, task, dtype, decoder)}
    if task.name == "generate":
        documents["generation_config.json"] = loaded.generation
    written = {name: _json_bytes(document) for name, document in documents.items()}
    return HeldFiles(Path(), {**(checkpoint.root.contents if checkpoint.root else {}), **written})


def adapter_files(loaded: Loaded, lora: Lora) -> HeldFiles:
    """Every file of an adapter but its weights."""
    fields = {**lora.fields, "base_model_name_or_path": loaded.checkpoint.base_name}
    return HeldFiles(Path(), {peft.CONFIG: _json_bytes(fields)})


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
