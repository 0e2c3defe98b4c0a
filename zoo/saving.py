"""What a saved model consists of, and how the ranks write it."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loaders.export import Export
from loaders.sources import Joined
from loaders.weights import Gatherer
from zoo.network import Task
from zoo.runtime import Runtime

# Tokenizers, processors and sentence-transformers' modules go with the weights.
_COMPANIONS = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "*processor_config.json",
    "modules.json",
    "sentence_*config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/*",
)


@dataclass
class Save:
    folder: Path
    shard_bytes: int
    dtype: torch.dtype
    gathered: Mapping[str, str]  # the name for each key that the ranks hold
    carried: Joined  # tensors that are written as they are
    documents: Mapping[str, Any]  # JSON files by name
    companions: Mapping[Path, Path]  # files to copy, by their place in the folder
    write_optimizer: Callable[[Runtime, Path], None] | None

    def fingerprint(self) -> tuple:
        """Only rank 0 touches files, so launched ranks need agree on no more than this."""
        return self.gathered, self.write_optimizer


def write(runtime: Runtime, save: Save) -> None:
    mesh, export = runtime.mesh, None
    with ExitStack() as stack:
        with mesh.world.together():
            if mesh.world.rank == 0:
                export = Export(save.folder, save.shard_bytes, save.write_optimizer is not None)
                stack.callback(export.close)
        with runtime.weights() as module:
            gatherer = Gatherer(module, mesh.replica)
            for key, name in save.gathered.items():
                tensor = None if mesh.dp.rank else gatherer.gather(key)
                # This also keeps the other ranks from sending faster than the disk takes.
                with mesh.world.together():
                    if export and tensor is not None:
                        export.weights.add(name, _cast(tensor, save.dtype, name))
        if save.write_optimizer:
            save.write_optimizer(runtime, export.optimizer if export else save.folder)
        with mesh.world.together():
            if export:
                _finish(export, save)


def _cast(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    cast = tensor.to(dtype)
    if cast is not tensor and cast.isinf().any() and not tensor.isinf().any():
        raise ValueError(f"{name} has values too large for {dtype}")
    return cast


def _finish(export: Export, save: Save) -> None:
    for name in save.carried.tensors:
        export.weights.add(name, save.carried.read(name).clone())
    for place, file in save.companions.items():
        (export.scratch / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, export.scratch / place)
    for name, document in save.documents.items():
        (export.scratch / name).write_text(json.dumps(document, indent=2, default=str) + "\n")
    export.commit()


def companions(folder: Path, with_code: bool) -> dict[Path, Path]:
    """`with_code` copies the Python files that a family's own format comes with. They are never run."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is gone, so its tokenizer cannot be saved with the weights")
    files = (file for pattern in (*_COMPANIONS, *["*.py"] * with_code) for file in folder.glob(pattern))
    return {file.relative_to(folder): file for file in files if file.is_file()}


def saved_config(
    fields: Mapping[str, Any], architecture: str, task: Task, dtype: torch.dtype, decoder: bool
) -> dict[str, Any]:
    """`fields` for the tensors being saved, in a spelling that transformers 4 and 5 both read."""
    config = _respelt(fields, str(dtype).removeprefix("torch."))
    if task.name == "value":
        if not architecture.endswith("Classification") or (task.fresh and decoder):
            stem = re.sub(r"(For[A-Z]\w+|LMHeadModel|Model)$", "", architecture)
            # A decoder's head for whole sequences has no bias in transformers.
            architecture = f"{stem}For{'Token' if task.bias and not task.fresh else 'Sequence'}Classification"
        if len(config.get("id2label") or ()) != task.labels:
            config["id2label"] = {str(label): f"LABEL_{label}" for label in range(task.labels)}
            config["label2id"] = {name: int(label) for label, name in config["id2label"].items()}
            config.pop("num_labels", None)
    return config | {"architectures": [architecture]}


def _respelt(fields: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    config = {
        name: _respelt(value, dtype) if name in ("text_config", "vision_config") and value else value
        for name, value in fields.items()
    }
    config |= {"dtype": dtype, "torch_dtype": dtype}
    if (rope := config.get("rope_parameters")) and not config.get("rope_scaling"):
        if local := rope.get("sliding_attention"):
            config["rope_local_base_freq"] = local.get("rope_theta")
        scaling = dict(rope.get("full_attention", rope))
        config |= {
            name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling
        }
        if scaling.get("rope_type", "default") != "default" or "mrope_section" in scaling:
            config["rope_scaling"] = scaling
    return config
