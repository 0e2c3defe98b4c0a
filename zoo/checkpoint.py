"""From what the caller names to a family, a config and tensors."""

import os
import re
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from loaders.files import CheckpointError, download, read_object
from loaders.kv_scales import SCALE_NAME
from loaders.names import unwrapped
from loaders.sources import Joined, RandomSource, Source, open_folder
from parallel.mesh import Layout
from zoo import registry
from zoo.blueprint import Blueprint
from zoo.config import Config
from zoo.family import Family
from zoo.network import Task
from zoo.settings import DTYPES, as_dtype, one_of, whole_number

Name = str | os.PathLike[str]


class Checkpoint:
    """A folder, a Hub repository, or a registered name with random weights, for which `folder` is None."""

    def __init__(
        self,
        arch: Name,
        *,
        weights: Name | None = None,
        config: Any = None,
        revision: str | None = None,
        adapter: Name | None = None,
        config_only: bool = False,
    ) -> None:
        if not isinstance(arch, str | os.PathLike):
            raise ValueError(f"arch must be a folder, a registered name or a Hub id, not {arch!r}")
        self.name, self.config_only = os.fspath(weights or arch), config_only
        kind = None if os.path.isdir(arch) else registry.find(os.fspath(arch))
        if weights is not None and kind is None:
            raise ValueError(
                f"with weights=, {arch!r} must be a registered name. {registry.nearest(str(arch))}"
            )
        random = kind is not None and weights is None
        self.folder = None if random else _locate(self.name, revision, not config_only)
        self.adapter = None if adapter is None else _locate(os.fspath(adapter), None, True)
        if self.folder and _is_adapter(self.folder) and not self.adapter:
            base = Config(read_object(self.folder / "adapter_config.json")).text("base_model_name_or_path")
            self.adapter, self.folder = self.folder, _locate(base, None, not config_only)
        # The config as it would be saved: the stored one with the caller's changes.
        self.fields = self._stored_fields() | _given_fields(config)
        kind = kind or self._kind()
        if random:
            self.fields = kind.small(self.fields)
        self.kind = kind

    @cached_property
    def family(self) -> Family:
        return self.kind(Config(self.kind.complete(self.fields)))

    @cached_property
    def stored(self) -> Source:
        """The tensors under the names that they have on disk."""
        if self.folder is None or self.config_only:
            return Joined({})
        if not (self.folder / "config.json").is_file():
            from loaders.original import open_original

            return open_original(self.folder, self.fields)
        return open_folder(self.folder)

    @property
    def architecture(self) -> str:
        names = self.fields.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else self.kind.architectures[0]

    def generation_fields(self) -> dict[str, Any]:
        file = self.folder and self.folder / "generation_config.json"
        stored = read_object(file) if file and file.is_file() else {}
        if stored.get("eos_token_id") is None:
            stored["eos_token_id"] = self.family.config.get("eos_token_id")
        return stored

    def blueprint(self, layout: Layout, task: str, dtype: Any, new_head: int | None = None) -> Blueprint:
        chosen = self._dtype() if dtype == "auto" else as_dtype(dtype)
        return Blueprint(self.family, self._task(task, new_head), chosen, layout)

    def source(self, blueprint: Blueprint, seed: int, new_head: bool = False) -> Source:
        """The tensors under the model's keys, checked against it."""
        inventory, task = blueprint.inventory, blueprint.task
        random = RandomSource(inventory.usual_shapes, seed)
        if self.folder is None:
            warnings.warn(f"{self.name!r} names no checkpoint, so the weights are random", stacklevel=3)
            return random
        source = self.stored
        if self.fields.get("quantization_config"):
            from loaders.quantized import unpacked

            source = unpacked(source, self.fields["quantization_config"], inventory)
        if new_head:
            old = re.compile(_under(*self.family.value_keys))
            kept = {name: (source, name) for name in source.tensors if not old.search(unwrapped(name))}
            fresh = {key: (random, key) for key in random.tensors if key.startswith(f"{task.key}.")}
            source = Joined(kept | fresh)
        unused = [SCALE_NAME.pattern, *self.family.unused(task.name)]
        unused += [_under(self.family.head_key)] if task.name != "generate" else []
        unused += [_under(*self.family.value_keys)] if task.name == "embed" else []
        source = inventory.match(source, unused)
        if self.adapter:
            from loaders.adapters import merged

            source = merged(source, self.adapter, inventory)
        return source

    def _stored_fields(self) -> dict[str, Any]:
        if self.folder is None:
            return {}
        if (self.folder / "config.json").is_file():
            fields = read_object(self.folder / "config.json")
            older = (self.folder / name for name in ("quantize_config.json", "quant_config.json"))
            if not fields.get("quantization_config") and (file := next(filter(Path.is_file, older), None)):
                fields["quantization_config"] = read_object(file)
            return fields
        if (self.folder / "params.json").is_file():
            from loaders.original import read_params

            return read_params(self.folder)
        raise CheckpointError(f"{self.folder} has no config.json or params.json")

    def _kind(self) -> type[Family]:
        listed = self.fields.get("architectures")
        names = [*(listed if isinstance(listed, list) else []), self.fields.get("model_type")]
        names = [name for name in names if isinstance(name, str)]
        if not names:
            raise CheckpointError(f"the config in {self.folder} names no architectures and no model_type")
        if kind := registry.find(*names):
            return kind
        raise ValueError(f"the architecture {names[0]!r} is not registered. {registry.nearest(names[0])}")

    def _dtype(self) -> torch.dtype:
        named = str(self.fields.get("dtype") or self.fields.get("torch_dtype")).removeprefix("torch.")
        stored = [
            t.dtype for t in self.stored.tensors.values() if t.dtype in DTYPES.values() and len(t.shape) > 1
        ]
        return DTYPES.get(named) or max(stored, key=stored.count, default=torch.float32)

    def _task(self, name: str, new_head: int | None) -> Task:
        family = self.family
        if name == "auto":
            name = "value" if new_head is not None else self._usual_task()
        one_of(f"the task of {self.kind.architectures[0]}", name, family.tasks)
        if name == "generate" and not family.causal:
            raise ValueError("the config has is_causal: false, so the task cannot be 'generate'")
        if new_head is not None:
            one_of("with new_head, the task", name, ["value"])
            return Task(name, family.value_keys[0], whole_number("new_head", new_head, 1, 2**16))
        if name != "value":
            return Task(name)
        if self.folder is None or self.config_only:
            return Task(name, family.value_keys[0], family.config.size("num_labels", 1))
        shapes = {unwrapped(name): stored.shape for name, stored in self.stored.tensors.items()}
        for key in family.value_keys:
            if shape := shapes.get(f"{key}.weight"):
                return Task(name, key, shape[0], f"{key}.bias" in shapes)
        raise CheckpointError(
            f"the checkpoint has no value head ({family.value_keys[0]}.weight); new_head=N starts a fresh one"
        )

    def _usual_task(self) -> str:
        if self.architecture.endswith("Classification"):
            return "value"
        backbone = self.architecture.endswith("Model") and self.architecture not in self.kind.architectures
        if backbone or not self.family.causal or (self.folder and (self.folder / "modules.json").is_file()):
            return "embed"
        return self.family.tasks[0]


def _under(*keys: str) -> str:
    """A pattern for the tensors under any of `keys`, whatever prefix they are stored with."""
    return rf"(^|\.)({'|'.join(re.escape(key.rpartition('.')[2]) for key in keys)})\.(weight|bias)$"


def _is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file()


def _given_fields(config: Any) -> dict[str, Any]:
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping | None):
        raise ValueError(f"config must be a dict or a transformers config, not {config!r}")
    return dict(fields or {})


def _locate(name: str, revision: str | None, weights: bool) -> Path:
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return path.absolute()
    if path.is_file():
        raise NotADirectoryError(f"{name} is a file; name the checkpoint's folder")
    if name.count("/") > 1 or name.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"there is no folder {name}")
    try:
        return download(name, revision, weights)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        if "/" in name:
            raise FileNotFoundError(f"{name} is no folder, and the Hub did not give it: {cause}") from None
        raise ValueError(
            f"{name!r} is no folder, registered name or Hub id. {registry.nearest(name)}"
        ) from None
