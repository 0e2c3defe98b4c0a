"""From what the caller names to a family, a config and tensors."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch

from loaders.errors import listing
from loaders.files import companions
from loaders.files.companions import TextFiles
from loaders.files.folder import FileSnapshot, InMemoryFiles
from loaders.formats import gguf, meta, sentence_transformers, transformers
from loaders.formats.peft.trained_base import TrainedBase
from loaders.names import unwrapped
from loaders.tensors.kv_scales import SCALE_NAME, Scales, read_scale_file, stored_scales
from loaders.tensors.random_source import RandomSource
from loaders.tensors.shards import Shards
from loaders.tensors.sources import Source, Stored
from loaders.tensors.views import Joined
from parallel.mesh import Layout
from zoo.checkpoint import detection, precision, tasks
from zoo.checkpoint.address import Address, locate, name_as_text
from zoo.checkpoint.config.generation import checked_generation_changes, generation_defaults
from zoo.checkpoint.config.model_code import ModelCode, read_model_code
from zoo.checkpoint.config.optional_fields import FOLLOWS_FIELD, without_ignored_fields
from zoo.checkpoint.config.overrides import as_overrides, with_overrides
from zoo.checkpoint.config.quantization_section import (
    QUANTIZATION,
    are_weights_plain,
    with_quantization_in_place,
)
from zoo.checkpoint.config.review import ConfigSources, review_config
from zoo.checkpoint.lora.adaptation import Adaptation
from zoo.checkpoint.lora.checks import checked_lora
from zoo.checkpoint.lora.new_adapter import new_adapter
from zoo.checkpoint.lora.options import AdapterOptions
from zoo.checkpoint.lora.trained_base import is_unrecorded_run, require_same_weights
from zoo.checkpoint.prompt_files import PromptFiles
from zoo.checkpoint.quantization import rounding_schemes
from zoo.checkpoint.reader import TensorReader
from zoo.checkpoint.tensors import SaveOnlyTensors, split_tensors
from zoo.core.checks import DTYPES, as_dtype
from zoo.core.load_options import Name
from zoo.definition.blueprint import Blueprint
from zoo.definition.family import Family, build_family
from zoo.definition.network import Task
from zoo.text.tokenization.tokenizer import Tokenizer


class Checkpoint:
    """A folder, a Hub repository, or a registered name with random weights, for which `folder` is None.

    `kind` is the class of its family. `fields` is its config as it would be saved: the stored one, with the
    changes of the caller and of any adapter. Nothing is read twice, and `snapshot` knows whether anything
    that was read has changed since.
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
        arch = os.fspath(arch)
        self.name = name_as_text("weights", weights) or arch
        self.vision = vision
        self.config_only = config_only
        self.snapshot = FileSnapshot()
        self._adapter_options = AdapterOptions(adapter, lora)

        named_family = detection.named_family(arch, weights, config)
        address = Address(
            self.name, revision, name_as_text("subfolder", subfolder), name_as_text("gguf_file", gguf_file)
        )
        self._find_folders(address, has_random_weights=named_family is not None and weights is None)
        self._forced_family = arch if weights is not None else self._trained_base.family

        self._resolve_config(config, named_family)
        self.generation_changes: dict[str, Any] = {}
        if generation_config is not None:
            self.generation_changes = checked_generation_changes(generation_config, self._stored_generation)

        self.base_architecture = self.architecture
        self._adaptation = self._adapt_config()

        open_all: Callable[[], Source] = partial(Joined, {})
        if self.format and not config_only:
            open_all = partial(self.format.open_weights, self._backbone, self.fields)
        self.reader = TensorReader(open_all)

    # The steps of `__init__`.

    def _find_folders(self, address: Address, has_random_weights: bool) -> None:
        """Find the folders of the model and of its adapter, and the model's format."""
        within = address.subfolder or address.gguf_file or address.revision
        if has_random_weights and within:
            raise ValueError(
                f"{self.name!r} is a registered name, so it has no subfolder, file or revision {within!r}"
            )
        adapter_name = self._adapter_options.name_to_locate(self.name)
        located = locate(None if has_random_weights else address, adapter_name, self.snapshot)
        self._adapter_options.require_found(located.adapter)

        self.address = located.address
        self.adapter = located.adapter
        self._root = located.root
        self._backbone = located.backbone
        self.folder = self._backbone.path if self._backbone else None
        self.format = detection.format_of(self._backbone) if self._backbone else None

        # An adapter's record describes the base that it names, so it does not hold for one the caller names.
        self._is_named_by_adapter = located.is_named_by_adapter
        self._trained_base = TrainedBase()
        if self.adapter and self._is_named_by_adapter:
            self._trained_base = self.adapter.trained_base

    def _resolve_config(self, config: Any, named_family: type[Family] | None) -> None:
        """Settle the family and the base model's config, from the stored config and the caller's."""
        stored = self._read_stored_config()
        overrides = dict(as_overrides(config))
        if self.adapter:  # on any base, an adapter needs the config that it was trained with
            overrides = self.adapter.trained_base.config | overrides
        fields = with_overrides(stored, overrides)

        self.kind = named_family or detection.configured_family(fields, self._forced_family, self.folder)
        if self.folder is None:
            fields = self.kind.small(fields)

        is_converted = self.format in (gguf, meta)
        code = ModelCode()
        if self._backbone and not is_converted:
            code = read_model_code(self._backbone, fields)
        follows_all = is_converted or (self.adapter is not None and is_unrecorded_run(self.adapter))
        self.fields = without_ignored_fields(
            fields, self.kind, stored=stored, overrides=overrides, code=code, follows_all=follows_all
        )
        self._config_sources = ConfigSources(stored, overrides, code)

    def _read_stored_config(self) -> dict[str, Any]:
        if self.format is None:
            return {}
        stored = self.format.read_config(self._backbone, self.config_only)
        detection.require_known_version(stored, self.folder)
        return with_quantization_in_place(stored, has_plain_weights=lambda: self._has_plain_weights(stored))

    def _has_plain_weights(self, stored_config: dict[str, Any]) -> bool:
        """False too if there are no weights, or if only the config is wanted and they are on the Hub."""
        if not (self.address and self._backbone and transformers.has_weights(self._backbone)):
            return False
        if self.config_only and not self.address.is_local:
            return False
        return are_weights_plain(self._backbone, stored_config)

    def _adapt_config(self) -> Adaptation | None:
        """Make `fields` describe the model with its adapter, and return how the adapter changes the base."""
        if self.adapter is None:
            return None
        adaptation = Adaptation(
            self.adapter,
            self.fields,
            build_family=self._build_family,
            keeps_loras_apart=self._adapter_options.resumes_lora,
            quantize=self._trained_base.quantize,
        )
        self.fields = adaptation.fields
        architecture = adaptation.architecture(self.base_architecture)
        if architecture != self.base_architecture:
            self.fields["architectures"] = [architecture]
        return adaptation

    # What the model is.

    @cached_property
    def family(self) -> Family:
        return self._build_family(self.fields)

    def _build_family(self, fields: dict[str, Any]) -> Family:
        return build_family(self.kind, fields, vision=self.vision)

    @property
    def architecture(self) -> str:
        names = self.fields.get("architectures")
        if isinstance(names, list) and names:
            return str(names[0])
        return self.kind.architectures[0]

    @property
    def model_type(self) -> str:
        return self.fields.get("model_type", self.kind.model_type)

    @property
    def has_merged_adapter(self) -> bool:
        return self.adapter is not None and not self._adapter_options.resumes_lora

    @property
    def untied_keys(self) -> list[str]:
        """The keys of the embedding and the head, if they are one weight on disk that the adapter parts."""
        return self._adaptation.untied_keys if self._adaptation else []

    def as_base(self) -> TrainedBase:
        """What an adapter that is trained on this checkpoint records of it, besides its address."""
        if self.address is None:
            return TrainedBase()
        stored = self._config_sources.stored
        overrides = self._config_sources.overrides
        changes = {name: value for name, value in overrides.items() if stored.get(name, ...) != value}
        if FOLLOWS_FIELD in self.fields:  # naming an optional field with its stored value is a change too
            changes[FOLLOWS_FIELD] = self.fields[FOLLOWS_FIELD]
        digest = self.reader.digest() if self.address.is_local else None  # a Hub commit never changes
        return TrainedBase(digest=digest, family=self._forced_family, config=changes)

    # The files that go with the weights.

    @cached_property
    def base_prompt_files(self) -> PromptFiles:
        """The tokenizer, templates and generation config of the model without its adapter."""
        generation = generation_defaults(self._stored_generation, self.fields, self.family)
        if self._backbone is None:
            return PromptFiles(None, generation)
        text = companions.text_files(self._backbone)
        files = dict(text.contents)
        if self.format is transformers:
            files["config.json"] = self._backbone.read("config.json")  # it may name the tokenizer's class

        # Any of these configs may name Python files, which a save must copy.
        configs = [json.dumps(self.fields, default=str).encode()]
        configs += [data for name, data in files.items() if name.endswith("_config.json")]
        files |= companions.code_files(self._backbone, configs)
        return PromptFiles(TextFiles(text.path, files, text.absent), generation)

    @cached_property
    def prompt_files(self) -> PromptFiles:
        """The tokenizer, templates and generation config, with an adapter's in place of the base's."""
        if self.adapter is None:
            return self.base_prompt_files
        return self.base_prompt_files.with_adapter(self.adapter.folder, self.family)

    @cached_property
    def root(self) -> InMemoryFiles | None:
        """Every file that goes with the weights, the adapter's included, as a save would lay them out."""
        text = self.prompt_files.text
        if self._root is None or text is None:
            return None
        module_files = sentence_transformers.unnested_files(self._root)
        return InMemoryFiles(self._root.path, {**text.contents, **module_files})

    def tokenizer(self) -> Tokenizer | None:
        """The family's tokenizer, reading the files as they were at loading."""
        return self.prompt_files.tokenizer(self.family)

    def generation_fields(self) -> dict[str, Any]:
        """The checkpoint's defaults for generation, without the caller's `generation_changes`."""
        return dict(self.prompt_files.generation)

    @cached_property
    def _stored_generation(self) -> dict[str, Any] | None:
        """generation_config.json, or None if there is none or it cannot be downloaded."""
        folder = self._backbone
        if folder and folder.has(companions.GENERATION) and folder.obtainable([companions.GENERATION]):
            return folder.object(companions.GENERATION)
        return None

    # The blueprint.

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
        compute_dtype = self._auto_dtype(trainable) if dtype == "auto" else as_dtype(dtype)
        checked_task = self._task(task, new_head)
        quantization = self.fields.get(QUANTIZATION)
        blueprint = Blueprint(self.family, checked_task, compute_dtype, layout, quantization, **options)

        generation = self._stored_generation
        if generation is not None:
            generation = generation | self.generation_changes
        review_config(blueprint, self.fields, self._config_sources, generation)

        blueprint = self._with_quantization(blueprint, quantize)
        if self._adapter_options.lora is not None:
            return self._with_lora(blueprint, seed)
        if trainable:
            self._require_trainable_as_a_whole(blueprint)
        return blueprint

    def _auto_dtype(self, trainable: bool) -> torch.dtype:
        """What `dtype="auto"` means: an adapter's dtype in training, else `config=`'s, else the model's."""
        overridden = precision.configured_dtype_name(self._config_sources.overrides)
        if self._trained_base.dtype:
            dtype = as_dtype(self._trained_base.dtype)
        elif overridden in DTYPES:
            dtype = DTYPES[overridden]
        else:
            dtype = precision.usual_dtype(self.fields, self.reader.headers_for_dtype)
        if trainable and dtype == torch.float16:
            return torch.bfloat16  # small gradients vanish in float16, and bfloat16 has the range of float32
        return dtype

    def _task(self, name: str, new_head: int | None) -> Task:
        if name == "auto" and new_head is not None:
            name = "value"
        elif name == "auto":
            is_sentence_model = self._root is not None and sentence_transformers.detect(self._root)
            name = tasks.usual_task(self.family, self.architecture, is_sentence_model)
        has_stored_head = name == "value" and new_head is None
        candidates = self._value_head_candidates() if has_stored_head else None
        return tasks.checked_task(self.family, name, new_head, candidates)

    def _value_head_candidates(self) -> Mapping[str, Stored] | None:
        """The tensors among which a value head would be, or None if the tensors are not known."""
        if self._adaptation and self._adaptation.has_value_head:
            return self._adaptation.adapter.whole
        if self.folder is None or self.config_only:
            return None
        return self.reader.headers_for_value_head()

    def _with_quantization(self, blueprint: Blueprint, quantize: str | None) -> Blueprint:
        if isinstance(self._backbone, gguf.GgufFolder):
            blueprint = blueprint.with_quantization(self._backbone.schemes(blueprint.inventory))
        if quantize is None and self._adapter_options.resumes_lora:
            quantize = self._trained_base.quantize
        if quantize is not None:
            blueprint = blueprint.with_quantization(rounding_schemes(blueprint, quantize), rounds=quantize)
        activations = self._trained_base.activations or precision.recorded_activations(self.fields)
        return blueprint.with_usual_activations(activations)

    def _with_lora(self, blueprint: Blueprint, seed: int) -> Blueprint:
        if self._adapter_options.resumes_lora and self.adapter:
            adapter = self.adapter
        else:
            fields = {"model_type": self.model_type} | self.fields
            adapter = new_adapter(self._adapter_options.lora, blueprint, fields, self.architecture, seed)
        return blueprint.with_lora(checked_lora(adapter, blueprint))

    def _require_trainable_as_a_whole(self, blueprint: Blueprint) -> None:
        if self.adapter and not self._adapter_options.adapter:
            raise ValueError(
                f"{self.name} is an adapter, but trainable=True alone trains every weight. To go on training "
                "the adapter, name it as lora= too; to merge it and train the whole model, as adapter= too"
            )
        if blueprint.is_quantized:
            raise ValueError(
                "a quantised checkpoint cannot be trainable as a whole; "
                "pass lora=, or save it with dtype= and train that"
            )

    # The tensors.

    @property
    def stored(self) -> Source:
        """The tensors under the names that they have on disk."""
        return self.reader.source

    def find_shards(self) -> Shards | None:
        """The shards that an index lists, all unopened. None for any other form of checkpoint."""
        if self._backbone is None or self.format is not transformers:
            return None
        return transformers.find_shards(self._backbone, self.fields)

    def tensors(self, blueprint: Blueprint, seed: int = 0) -> tuple[Source, SaveOnlyTensors]:
        """The tensors to load, under the model's keys and checked against it, and those that a save adds."""
        stored = self.stored
        if self.adapter and self._is_named_by_adapter:
            require_same_weights(self.adapter, self.reader.digest)
        if self.folder is None:
            warnings.warn(f"{self.name!r} names no checkpoint, so the weights are random", stacklevel=4)
            stored = RandomSource(blueprint.inventory.usual_shapes, seed, blueprint.inventory.index_bounds)
            if not (self._adaptation or blueprint.rounds):
                return stored, SaveOnlyTensors(Joined({}), [])
        return split_tensors(stored, blueprint, self._adaptation, seed, self.snapshot.weight_files)

    def source(self, blueprint: Blueprint, seed: int = 0) -> Source:
        """The tensors to load, for a model that will not be saved."""
        source, _ = self.tensors(blueprint, seed)
        return source

    def scale_tensors(self) -> dict[str, torch.Tensor]:
        """The KV scales among the stored tensors."""
        names = filter(SCALE_NAME.search, self.stored.tensors)
        return {unwrapped(name): self.stored.read(name).clone() for name in names}

    def kv_scales(self, blueprint: Blueprint, file: Name | None, used: bool = False) -> Scales:
        """The KV scales in `file`, or else the checkpoint's. If they are to be `used`, none may be absent."""
        heads = self.family.heads
        tp = blueprint.layout.tp
        layers = blueprint.specs
        if file is not None:
            return read_scale_file(Path(os.path.expanduser(file)), self.model_type, layers, heads, tp)
        scales = stored_scales(self.scale_tensors(), heads, tp, layers)
        missing = [str(layer) for layer in layers if layer not in scales]
        if used and missing:
            raise ValueError(
                f"the FP8 cache has no scales for layers {listing(missing)}, and would clip values past 448; "
                "`zoo calibrate` makes a file for kv_scales="
            )
        return scales
