"""A PEFT LoRA adapter: its files, and which of a model's tensors its own are for."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.folder import Folder
from loaders.formats.peft import trained_base
from loaders.formats.peft.config import AdapterConfig
from loaders.formats.peft.merged_tensors import Place
from loaders.names import Inventory, listing, unwrapped
from loaders.tensors.sources import Source, Stored, open_file
from parallel.placement import Region

CONFIG = "adapter_config.json"
WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."
_WEIGHTS = (WEIGHTS, "adapter_model.bin")
_LORA_PART = re.compile(r"(.+)\.lora_([AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)(?:\.weight)?")
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter)(?=\.|$)")


def detect(folder: Folder) -> bool:
    return folder.has(CONFIG)


def own_files(folder: Folder) -> list[str]:
    return [CONFIG, *_WEIGHTS, trained_base.FILE] if detect(folder) else []


def _open_weights(folder: Folder) -> Source:
    if (file := next(filter(folder.has, _WEIGHTS), None)) is None:
        raise CheckpointError(f"{folder.path} has no {' or '.join(_WEIGHTS)}")
    return open_file(folder, file)


class Adapter:
    """The config, and the names of the tensors by what they do. A new one has its tensors in `stored`."""

    def __init__(self, folder: Any, stored: Source | None = None) -> None:
        self.folder, self.config = folder, AdapterConfig(folder.fields(CONFIG))
        self.trained_base = trained_base.TrainedBase.read(folder)
        self.stored = stored or _open_weights(folder)
        if not self.stored.tensors:
            raise CheckpointError(
                f"the adapter in {folder.path} holds no tensors, as when a sharded model is saved without "
                "gathering them; save it again, or load the base alone"
            )
        self.originals: dict[str, str] = {}  # the base's own tensors, resized or trained in place
        self.copies: dict[str, str] = {}  # of `modules_to_save`
        self.token_rows: dict[str, str] = {}
        self.loras: dict[str, dict[str, str]] = {}  # by PEFT's name for the layer, with its wrappers
        for own in self.stored.tensors:
            name = unwrapped(own)
            plain = _WRAPPER.sub("", name)
            layer, _, last = plain.rpartition(".")
            if found := _LORA_PART.fullmatch(name):
                self.loras.setdefault(found[1], {})[found[2]] = own
            elif last == "trainable_tokens_delta":
                self.token_rows[layer] = own
            elif ".modules_to_save." in name or (name == plain and self.config.copies(layer)):
                self.copies[plain] = own
            elif not _TRAINING_STATE.search(name):
                self.originals[plain] = own

    @property
    def whole(self) -> dict[str, Stored]:
        """The tensors that take the place of the base's, or that it lacks."""
        return {name: self.stored.tensors[stored] for name, stored in (self.originals | self.copies).items()}

    @property
    def biased(self) -> list[str]:
        """The layers to whose bias a LoRA adds."""
        return [layer for layer, parts in self.loras.items() if "B.bias" in parts]

    def changes(self, *layers: str) -> bool:
        """Whether it changes any of `layers`, whatever prefix they have here."""
        names = {layer.rpartition(".")[2] for layer in layers}
        return any(names.intersection(name.split(".")) for name in self.stored.tensors)


class Targets:
    """Which of a model's tensors an adapter's are for. `unused` and `tied` are as in `peft_merge.merged`."""

    def __init__(
        self, adapter: Adapter, inventory: Inventory, unused: list[str], tied: Collection[str] = ()
    ) -> None:
        self.adapter, self.config, self.inventory = adapter, adapter.config, inventory
        self.unused, self.tied = unused, tied
        self.keys = {*inventory.shapes, *tied}
        self.transposed = {form.key for forms in inventory.needs for form in forms if form.transposed}
        # For each stack of experts, each expert's own key and its region of the stack.
        self.stacks: dict[str, dict[str, Region]] = {}
        for own, *others in inventory.needs:
            for stack in (form for form in others if len(form.box) == 3):
                self.stacks.setdefault(stack.key, {})[own.key] = stack
        # Those whose experts have no keys of their own, in the model's order.
        self.lone_stacks = list(dict.fromkeys(own.key for own, *_ in inventory.needs if len(own.box) == 3))

    def loras(self) -> Iterator[tuple[str, str, Mapping[str, str]]]:
        """For each LoRA: the tensor that it changes, what the config's patterns know it by, and its parts."""
        skipped = []
        for wrapped, parts in self.adapter.loras.items():
            layer = _WRAPPER.sub("", wrapped)
            if parameter := self._parameter(wrapped, layer):
                yield parameter, parameter, parts
            elif self.config.targets(layer) or (
                self.config.ties and self.key(f"{layer}.weight") in self.tied
            ):
                yield f"{layer}.weight", layer, parts
            else:
                skipped.append(layer)
        if skipped:
            raise CheckpointError(
                f"{self.config.fields.where} does not target {listing(skipped)}, though the adapter has "
                "tensors for them; mend its target_modules, or remove the tensors that are not to be used"
            )

    def factors(
        self, layer: str, parts: Mapping[str, str], outputs: int, inputs: int, experts: int = 1
    ) -> dict[str, Place]:
        """A layer's tensors, checked, with an embedding's named as a linear layer's are."""
        parts = {re.sub(r"embedding_(.)", r"\1.weight", part): name for part, name in parts.items()}
        rank = self.config.rank(layer) * experts
        shapes: dict[str, tuple[float, ...]] = {"A.weight": (rank, inputs), "B.weight": (outputs, rank)}
        if self.config.dora:
            shapes["magnitude_vector"] = (outputs,)
        if self.config.lora_bias:
            shapes["B.bias"] = (outputs,)
        if parts.keys() != shapes.keys() or not rank:
            raise CheckpointError(
                f"the adapter has {listing(sorted(parts))} for {layer}, "
                f"but its config gives {listing(sorted(shapes))}"
            )
        for part, name in parts.items():
            self.expect(name, shapes[part])
        return {part: (self.adapter.stored, name) for part, name in parts.items()}

    def key(self, name: str) -> str | None:
        key = self.inventory.naming.key(name, self.keys)
        if key is None and not any(re.search(pattern, name) for pattern in self.unused):
            raise CheckpointError(
                f"the adapter in {self.adapter.folder.path} changes {name}, which the model does not have"
            )
        return key

    def expect(self, name: str, shape: tuple[float, ...]) -> None:
        stored = self.adapter.stored.tensors[name]
        if stored.shape != shape or not stored.is_plain:
            raise CheckpointError(
                f"the adapter's {name} is {stored.dtype} of shape {list(stored.shape)}, "
                f"but the configs give floating-point values of shape {list(shape)}"
            )

    def _parameter(self, wrapped: str, layer: str) -> str | None:
        """Which of `target_parameters` a LoRA is for. Each wraps its module, the first innermost."""
        names = [f"{layer}.{target.rpartition('.')[2]}" for target in self.config.parameters]
        targeted = filter(self.config.targets_parameter, names)
        keys = {key: name for name in targeted if (key := self.inventory.naming.key(name, self.keys))}
        if len(keys) > 1:
            keys = {key: keys[key] for key in (*self.stacks, *self.lone_stacks) if key in keys}
        outermost_first = list(keys.values())[::-1]
        depth = wrapped.count(".base_layer")
        return outermost_first[depth] if depth < len(outermost_first) else None
