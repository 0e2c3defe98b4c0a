"""From what the caller names to a family, a config and tensors."""

import json
import os
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from loaders.errors import CheckpointError
from loaders.files import companions
from loaders.files.companions import TextFiles
from loaders.files.folder import FileSnapshot, HeldFiles
from loaders.formats import gguf, meta, sentence_transformers, transformers
from loaders.formats.peft import Adapter
from loaders.formats.peft.trained_base import TrainedBase, weights_digest
from loaders.names import listing, unwrapped
from loaders.tensors.kv_scales import SCALE_NAME, Scales, read_scale_file, stored_scales
from loaders.tensors.sources import Joined, RandomSource, Source, Stored
from parallel.mesh import Layout
from zoo.checkpoint import config as settings
from zoo.checkpoint import detection, tasks
from zoo.checkpoint.address import Address, locate
from zoo.checkpoint.config.overrides import given_fields
from zoo.checkpoint.lora.adaptation import Adaptation
from zoo.checkpoint.lora.checks import checked_lora
from zoo.checkpoint.lora.new_adapter import new_adapter
from zoo.checkpoint.lora.trained_base import is_unrecorded_run, require_same_weights
from zoo.checkpoint.precision import dtype_name, recorded_activations, usual_dtype
from zoo.checkpoint.prompt_files import PromptFiles
from zoo.checkpoint.quantization import rounding_schemes
from zoo.checkpoint.tensors import SaveOnlyTensors, divided
from zoo.core.checks import DTYPES, as_dtype
from zoo.core.config import Config
from zoo.definition.blueprint import Blueprint
from zoo.definition.family import Family
from zoo.text.tokenizer import Tokenizer

Name = str | os.PathLike[str]


class Checkpoint:
    """A folder, a Hub repository, or a registered name with random weights, for which `folder` is None.

    Nothing is read twice, and `snapshot` knows whether any of it has changed since.
    """

    def __init__(
        self,
        arch: Name,
        *,
        weights: Name | None = None,
        config: Any = None,
        generation_config: Any = None,
        revision: str | None = None,
        subfolder: Name | None = None,
        adapter: Name | Literal[False] | None = None,
        lora: Any = None,
        gguf_file: Name | None = None,
        vision: bool = True,
        config_only: bool = False,
    ) -> None:
        if not isinstance(arch, str | os.PathLike):
            raise ValueError(f"arch must be a folder, a registered name or a Hub id, not {arch!r}")
        self.name = _text("weights", weights) or os.fspath(arch)
        self.config_only, self.vision, self.snapshot = config_only, vision, FileSnapshot()
        kind = detection.named_family(os.fspath(arch), weights, config)
        address = Address(self.name, revision, _text("subfolder", subfolder), _text("gguf_file", gguf_file))
        is_random = kind is not None and weights is None
        if is_random and (within := subfolder or gguf_file or revision):
            raise ValueError(
                f"{arch!r} is a registered name, so it has no subfolder, file or revision {within!r}"
            )
        self._lora, self._resumes_lora = lora, isinstance(lora, str | os.PathLike)
        self._is_adapter_named = bool(adapter)
        found = locate(None if is_random else address, self._adapter_name(adapter), self.snapshot)
        if self._resumes_lora and found.adapter is None:
            raise CheckpointError(f"{lora} has no adapter_config.json")
        self._root, self._backbone, self.adapter = found.root, found.backbone, found.adapter
        self.address = found.address
        self.folder = self._backbone.path if self._backbone else None
        self.format = detection.format_of(self._backbone) if self._backbone else None
        self._stored_fields = self.format.read_config(self._backbone, config_only) if self.format else {}
        detection.require_known_version(self._stored_fields, self.folder)
        self.generation_changes = {}
        if generation_config is not None:
            self.generation_changes = settings.generation_changes(self._stored_generation, generation_config)

        # An adapter needs the config that it was trained with on any base. The rest of its record describes
        # the base that it names, and gives way to one that the caller names.
        recorded = self.adapter.trained_base if self.adapter else TrainedBase()
        self._as_trained = recorded if found.is_named_by_adapter else TrainedBase()
        self._changes = recorded.config | dict(given_fields(config))
        self._forced_family = os.fspath(arch) if weights is not None else self._as_trained.family
        # The config as it would be saved: the stored one with the changes of the caller and of the adapter.
        self.fields = settings.with_changes(self._stored_fields, self._changes)
        self.kind = kind or detection.configured_family(self.fields, self._forced_family, self.folder)
        if is_random:
            self.fields = self.kind.small(self.fields)
        is_converted = self.format in (gguf, meta)
        self._own_code = settings.own_code(None if is_converted else self._backbone, self.fields)
        self.fields = settings.as_trained(
            self.fields,
            self.kind,
            stored=self._stored_fields,
            config=self._changes,
            code=self._own_code,
            follows_all=is_converted or bool(self.adapter and is_unrecorded_run(self.adapter)),
        )
        self.base_architecture = self.architecture
        self.adaptation = None
        if self.adapter:
            self.adaptation = Adaptation(
                self.adapter, self.fields, self._family, self._resumes_lora, self._as_trained.quantize
            )
            self.fields = self.adaptation.fields
            if (adapted := self.adaptation.architecture(self.base_architecture)) != self.base_architecture:
                self.fields["architectures"] = [adapted]
        if self.adapter and found.is_named_by_adapter and not config_only:
            require_same_weights(self.adapter, self.stored)

    @cached_property
    def family(self) -> Family:
        return self._family(self.fields)

    @cached_property
    def stored(self) -> Source:
        """The tensors under the names that they have on disk."""
        if self.format is None or self.config_only:
            return Joined({})
        return self.format.open_weights(self._backbone, self.fields)

    @cached_property
    def base_prompt_files(self) -> PromptFiles:
        """Those of the model without its adapter."""
        generation = settings.generation_fields(self._stored_generation, self.fields, self.family)
        if self._backbone is None:
            return PromptFiles(None, generation)
        text = companions.text_files(self._backbone)
        files = dict(text.contents)
        if self.format is transformers:
            files["config.json"] = self._backbone.read("config.json")  # it may name the tokenizer's class
        configs = [json.dumps(self.fields, default=str).encode()]
        configs += [data for name, data in files.items() if name.endswith("_config.json")]
        files |= companions.code_files(self._backbone, configs)
        return PromptFiles(TextFiles(text.path, files, text.absent), generation)

    @cached_property
    def prompt_files(self) -> PromptFiles:
        if self.adapter is None:
            return self.base_prompt_files
        return self.base_prompt_files.with_adapter(self.adapter.folder, self.family)

    @cached_property
    def root(self) -> HeldFiles | None:
        """Every file that goes with the weights, as a save would lay them out, with the adapter's own."""
        text = self.prompt_files.text
        if self._root is None or text is None:
            return None
        return HeldFiles(
            self._root.path, {**text.contents, **sentence_transformers.unnested_files(self._root)}
        )

    def tokenizer(self) -> Tokenizer | None:
        """The family's tokenizer, reading the files as they were at loading."""
        return self.prompt_files.tokenizer(self.family)

    @property
    def has_merged_adapter(self) -> bool:
        return self.adapter is not None and not self._resumes_lora

    @property
    def architecture(self) -> str:
        names = self.fields.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else self.kind.architectures[0]

    def as_base(self) -> TrainedBase:
        """What an adapter that is trained on this checkpoint records of it, besides its address."""
        if self.address is None:
            return TrainedBase()
        stored = self._stored_fields
        changes = {name: value for name, value in self._changes.items() if stored.get(name, ...) != value}
        if settings.FOLLOWS_FIELD in self.fields:  # naming a field with its stored value is a change too
            changes[settings.FOLLOWS_FIELD] = self.fields[settings.FOLLOWS_FIELD]
        digest = weights_digest(self.stored) if self.address.is_local else None  # a commit never changes
        return TrainedBase(digest=digest, family=self._forced_family, config=changes)

    @property
    def model_type(self) -> str:
        return self.fields.get("model_type", self.kind.model_type)

    def generation_fields(self) -> dict[str, Any]:
        return dict(self.prompt_files.generation)

    def blueprint(
        self,
        layout: Layout,
        task: str,
        dtype: Any,
        new_head: int | None = None,
        seed: int = 0,
        quantize: str | None = None,
        trainable: bool = False,
        **options: Any,
    ) -> Blueprint:
        """Makes every check that needs no weights, for a plan as for a load. `options` go to `Blueprint`."""
        chosen = self._dtype(trainable) if dtype == "auto" else as_dtype(dtype)
        if task == "auto":
            has_modules = self._root is not None and sentence_transformers.detect(self._root)
            usual = tasks.usual_task(self.family, self.architecture, has_modules)
            task = usual if new_head is None else "value"
        checked = tasks.checked_task(self.family, task, new_head, self._head_tensors())
        blueprint = Blueprint(
            self.family,
            checked,
            chosen,
            layout,
            self.fields.get("quantization_config"),
            **options,
        )
        settings.review(
            blueprint,
            self.fields,
            stored=self._stored_fields,
            config=self._changes,
            generation=self._stored_generation,
            generation_changes=self.generation_changes,
            code=self._own_code,
        )
        if isinstance(self._backbone, gguf.GgufFolder):
            blueprint.schemes = self._backbone.schemes(blueprint.inventory)
        if quantize is None and self._resumes_lora:
            quantize = self._as_trained.quantize
        if quantize is not None:
            blueprint.schemes, blueprint.rounds = rounding_schemes(blueprint, quantize), quantize
        blueprint.usual_activations = self._as_trained.activations or recorded_activations(self.fields)
        if self._lora is not None:
            blueprint.lora = checked_lora(self._lora_adapter(blueprint, seed), blueprint)
        elif trainable:
            self._require_trainable_as_a_whole(blueprint)
        return blueprint

    def tensors(self, blueprint: Blueprint, seed: int = 0) -> tuple[Source, SaveOnlyTensors]:
        """The tensors to load, under the model's keys and checked against it, and those to carry."""
        stored = self.stored
        if self.folder is None:
            warnings.warn(f"{self.name!r} names no checkpoint, so the weights are random", stacklevel=4)
            stored = RandomSource(blueprint.inventory.usual_shapes, seed, blueprint.inventory.index_bounds)
            if not (self.adaptation or blueprint.rounds):
                return stored, SaveOnlyTensors(Joined({}), [])
        return divided(stored, blueprint, self.adaptation, seed, self.snapshot.weight_files)

    def source(self, blueprint: Blueprint, seed: int = 0) -> Source:
        return self.tensors(blueprint, seed)[0]

    def scale_tensors(self) -> dict[str, torch.Tensor]:
        """The KV scales among the stored tensors."""
        names = filter(SCALE_NAME.search, self.stored.tensors)
        return {unwrapped(name): self.stored.read(name).clone() for name in names}

    def kv_scales(self, blueprint: Blueprint, file: Name | None, used: bool = False) -> Scales:
        """Those in `file`, or else the checkpoint's. If `used` as they are, every layer needs them."""
        heads, tp, layers = self.family.heads, blueprint.layout.tp, blueprint.specs
        if file is not None:
            return read_scale_file(Path(os.path.expanduser(file)), self.model_type, layers, heads, tp)
        scales = stored_scales(self.scale_tensors(), heads, tp, layers)
        if used and (missing := [str(layer) for layer in layers if layer not in scales]):
            raise ValueError(
                f"the FP8 cache has no scales for layers {listing(missing)}, and would clip values past 448; "
                "`zoo calibrate` makes a file for kv_scales="
            )
        return scales

    @cached_property
    def _stored_generation(self) -> dict[str, Any] | None:
        folder, name = self._backbone, "generation_config.json"
        return folder.object(name) if folder and folder.has(name) and folder.obtainable([name]) else None

    def _adapter_name(self, adapter: Name | Literal[False] | None) -> str | Literal[False] | None:
        if not self._resumes_lora:
            return False if adapter is False else _text("adapter", adapter)
        if adapter:
            raise ValueError("give a folder as adapter= or as lora=, not as both")
        name = os.fspath(self._lora)
        return None if name == self.name else name  # the revision and the subfolder are then the adapter's

    def _require_trainable_as_a_whole(self, blueprint: Blueprint) -> None:
        if self.adapter and not self._is_adapter_named:
            raise ValueError(
                f"{self.name} is an adapter, but trainable=True alone trains every weight. To go on training "
                "the adapter, name it as lora= too; to merge it and train the whole model, as adapter= too"
            )
        if blueprint.is_quantized:
            raise ValueError(
                "a quantised checkpoint cannot be trainable as a whole; "
                "pass lora=, or save it with dtype= and train that"
            )

    def _lora_adapter(self, blueprint: Blueprint, seed: int) -> Adapter:
        if self._resumes_lora and self.adapter:
            return self.adapter
        if not (isinstance(self._lora, Mapping) or hasattr(self._lora, "peft_type")):
            raise ValueError(
                f"lora must be a dict of LoraConfig's fields or a folder, not {self._lora!r:.80}"
            )
        fields = {"model_type": self.model_type} | self.fields
        return new_adapter(self._lora, blueprint, fields, self.architecture, seed)

    def _family(self, fields: dict[str, Any]) -> Family:
        return self.kind(Config(self.kind.complete(fields) | {"language_model_only": not self.vision}))

    def _dtype(self, trainable: bool) -> torch.dtype:
        named = self._changes.get("dtype") or self._changes.get("torch_dtype")
        if self._as_trained.dtype:
            dtype = as_dtype(self._as_trained.dtype)
        else:
            dtype = DTYPES.get(dtype_name(named)) or usual_dtype(self.fields, self.stored)
        # Small gradients vanish in float16, and bfloat16 has the range of float32.
        return torch.bfloat16 if trainable and dtype == torch.float16 else dtype

    def _head_tensors(self) -> dict[str, Stored] | None:
        """The tensors among which a value head would be, if any are known."""
        if self.adaptation and self.adaptation.has_head:
            return self.adaptation.adapter.whole
        return None if self.folder is None or self.config_only else self.stored.tensors


def _text(option: str, value: Any) -> str | None:
    if not isinstance(value, str | os.PathLike | None):
        raise ValueError(f"{option} must be a name or a path, not {value!r:.80}")
    return None if value is None else os.fspath(value)
