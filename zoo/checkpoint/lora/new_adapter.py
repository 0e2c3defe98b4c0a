"""A new adapter for `lora={...}`. PEFT says which layers it has, on a model with no memory behind it."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from dataclasses import fields as fields_of
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from loaders.files.folder import HeldFiles
from loaders.formats.peft import CONFIG, Adapter
from loaders.tensors.sources import Source, Stored
from parallel.layers import Product, Table, VocabularyTable
from parallel.placement import Index, placed_weights
from zoo.checkpoint import tasks
from zoo.definition.blueprint import Blueprint
from zoo.definition.family import transformers_config

_STARTS = (True, False, "gaussian")


def new_adapter(
    given: Any, blueprint: Blueprint, fields: Mapping[str, Any], architecture: str, seed: int
) -> Adapter:
    """`given` is a `LoraConfig` or a dict of its fields. `fields` and `architecture` are the base's."""
    import peft

    settings = dict(given.to_dict() if isinstance(given, peft.LoraConfig) else given)
    if unknown := sorted(map(str, settings.keys() - {field.name for field in fields_of(peft.LoraConfig)})):
        raise ValueError(f"lora has {', '.join(unknown)}, which peft.LoraConfig does not")
    if (start := settings.get("init_lora_weights", True)) not in _STARTS:
        raise ValueError(f"lora has init_lora_weights={start!r}, but it must be one of {_STARTS}")
    model, task_type = _skeleton(blueprint, fields, architecture)
    if (named := settings.setdefault("task_type", task_type)) and task_type and named != task_type:
        raise ValueError(f"lora has task_type={named}, but this model is loaded for {task_type}")
    if not task_type:
        settings["task_type"] = None
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            config = peft.LoraConfig(**settings)
            adapted = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
            shapes = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    except (ValueError, TypeError, RuntimeError, AttributeError, KeyError) as error:
        raise ValueError(f"lora={settings!r:.200} is not valid for this model: {error}") from None
    final = adapted.active_peft_config.to_dict() | {"inference_mode": True}
    text = json.dumps(final, default=sorted)  # the names are sets
    return Adapter(
        HeldFiles(Path("lora"), {CONFIG: text.encode()}), _Initial(shapes, start, final["r"], seed)
    )


def _skeleton(
    blueprint: Blueprint, fields: Mapping[str, Any], architecture: str
) -> tuple[nn.Module, str | None]:
    """The model that PEFT would adapt, and its task type."""
    import transformers

    task = blueprint.task
    if task.name == "value" and (task.fresh or not architecture.endswith("Classification")):
        architecture = tasks.with_ending(architecture, "ForSequenceClassification")
    kind, reader = getattr(transformers, architecture, None), transformers_config(fields.get("model_type"))
    if kind is None or reader is None:
        return _from_our_layers(blueprint), None
    plain = {name: value for name, value in fields.items() if name != "quantization_config"}
    config = reader(**json.loads(json.dumps(plain, default=str)))
    if task.name == "value":
        config.num_labels = task.labels
    with torch.device("meta"):
        model = kind(config)
    by_task = {"generate": "CAUSAL_LM", "embed": "FEATURE_EXTRACTION"}
    return model, by_task.get(task.name, "TOKEN_CLS" if "ForToken" in architecture else "SEQ_CLS")


def _from_our_layers(blueprint: Blueprint) -> nn.Module:
    """For a family that transformers lacks: a linear layer under each key of one."""
    root = nn.Module()
    for module, name, placement in placed_weights(blueprint.whole):
        if name != "weight" or not isinstance(module, Product) or isinstance(module, Table | VocabularyTable):
            continue
        for form in (piece.forms[0] for piece in placement.pieces if len(piece.forms[0].box) == 2):
            *path, last = form.key.removesuffix(".weight").split(".")
            parent = root
            for step in path:
                parent = parent._modules.setdefault(step, nn.Module())  # type: ignore[assignment]
            sides = form.stored_shape if form.transposed else form.stored_shape[::-1]
            parent.add_module(last, nn.Linear(sides[0], sides[1], device="meta"))
    return root


class _Initial(Source):
    """PEFT's starting values, seeded by the tensor's name so that every layout sees the same."""

    def __init__(self, tensors: Mapping[str, Tensor], start: bool | str, rank: int, seed: int) -> None:
        self.tensors = {name: Stored(tuple(own.shape), torch.float32) for name, own in tensors.items()}
        self.start, self.rank, self.seed = start, rank, seed

    def read(self, name: str, index: Index = ()) -> Tensor:
        values = torch.zeros(self.tensors[name].shape, dtype=torch.float32, device="cpu")
        digest = hashlib.sha256(f"{self.seed}/{name}".encode()).digest()
        generator, bound = torch.Generator().manual_seed(int.from_bytes(digest[:7])), values.shape[-1] ** -0.5
        if ".lora_A." in name and self.start == "gaussian":
            values.normal_(0, 1 / self.rank, generator=generator)
        elif ".lora_A." in name or self.start is False:
            values.uniform_(-bound, bound, generator=generator)
        return values[index]
