"""A PEFT LoRA adapter's files and tensors."""

import re
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.folder import Folder
from loaders.formats.peft import trained_base
from loaders.formats.peft.config import AdapterConfig
from loaders.names import unwrapped
from loaders.tensors.sources import Source, Stored, open_file

CONFIG = "adapter_config.json"
WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."
WEIGHT_FILES = (WEIGHTS, "adapter_model.bin")
_LORA_PART = re.compile(r"(.+)\.lora_([AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)(?:\.weight)?")
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter)(?=\.|$)")


def detect(folder: Folder) -> bool:
    return folder.has(CONFIG)


def own_files(folder: Folder) -> list[str]:
    return [CONFIG, *WEIGHT_FILES, trained_base.FILE] if detect(folder) else []


def _open_weights(folder: Folder) -> Source:
    if (file := next(filter(folder.has, WEIGHT_FILES), None)) is None:
        raise CheckpointError(f"{folder.path} has no {' or '.join(WEIGHT_FILES)}")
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
