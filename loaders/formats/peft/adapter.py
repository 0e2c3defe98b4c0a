"""A PEFT LoRA adapter's files, and its tensors sorted by what they do."""

import re
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.folder import Folder
from loaders.formats.peft import trained_base
from loaders.formats.peft.config import AdapterConfig
from loaders.names import unwrapped
from loaders.tensors.files import open_file
from loaders.tensors.sources import Source, Stored

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
WEIGHT_FILES = (WEIGHTS, "adapter_model.bin")  # in order of preference
PREFIX = "base_model.model."  # of the name of each tensor

_LORA_PART = re.compile(
    r"(?P<layer>.+)\.lora_(?P<part>[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)(?:\.weight)?"
)
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_LAYER_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter)(?=\.|$)")


def detect(folder: Folder) -> bool:
    return folder.has(CONFIG)


def own_files(folder: Folder) -> list[str]:
    """The names that the files of the folder's adapter may have, if it holds an adapter."""
    return [CONFIG, *WEIGHT_FILES, trained_base.FILE] if detect(folder) else []


def without_layer_wrappers(name: str) -> str:
    """A name as it was before PEFT wrapped the model's layers in modules of its own."""
    return _LAYER_WRAPPER.sub("", name)


class Adapter:
    """An adapter's config and tensors. For a new adapter, pass its tensors as `stored`."""

    def __init__(self, folder: Any, stored: Source | None = None) -> None:
        self.folder = folder
        self.config = AdapterConfig(folder.fields(CONFIG))
        self.trained_base = trained_base.TrainedBase.read(folder)
        self.stored = stored or _open_weights(folder)
        if not self.stored.tensors:
            raise CheckpointError(
                f"the adapter in {folder.path} holds no tensors, as when a sharded model is saved without "
                "gathering them; save it again, or load the base alone"
            )
        # The values in these four are names in `self.stored`.
        self.loras: dict[str, dict[str, str]] = {}  # by the layer's name with PEFT's wrappers, then by part
        self.token_rows: dict[str, str] = {}  # rows of a table that were trained alone, by the layer's name
        self.copies: dict[str, str] = {}  # of `modules_to_save`, by the base tensor's name
        self.originals: dict[str, str] = {}  # the base's tensors, resized or trained in place, by their names
        for stored_name in self.stored.tensors:
            self._classify(stored_name)

    @property
    def whole(self) -> dict[str, Stored]:
        """The tensors that take the place of the base's, or that the base lacks."""
        stored_names = self.originals | self.copies
        return {name: self.stored.tensors[stored_name] for name, stored_name in stored_names.items()}

    @property
    def biased(self) -> list[str]:
        """The layers to whose bias a LoRA adds."""
        return [layer for layer, parts in self.loras.items() if "B.bias" in parts]

    def changes(self, *layers: str) -> bool:
        """Whether the adapter changes any of `layers`, whatever prefix it gives their names."""
        last_parts = {layer.rpartition(".")[2] for layer in layers}
        return any(last_parts.intersection(name.split(".")) for name in self.stored.tensors)

    def _classify(self, stored_name: str) -> None:
        name = unwrapped(stored_name)
        base_name = without_layer_wrappers(name)
        layer, _, parameter = base_name.rpartition(".")
        if match := _LORA_PART.fullmatch(name):
            parts = self.loras.setdefault(match["layer"], {})
            parts[match["part"]] = stored_name
        elif parameter == "trainable_tokens_delta":
            self.token_rows[layer] = stored_name
        elif ".modules_to_save." in name or (name == base_name and self.config.copies(layer)):
            self.copies[base_name] = stored_name
        elif not _TRAINING_STATE.search(name):
            self.originals[base_name] = stored_name


def _open_weights(folder: Folder) -> Source:
    for file in WEIGHT_FILES:
        if folder.has(file):
            return open_file(folder, file)
    raise CheckpointError(f"{folder.path} has no {' or '.join(WEIGHT_FILES)}")
