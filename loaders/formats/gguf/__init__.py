"""GGUF, the format of llama.cpp. A file is shown as the folder that transformers would have."""

import warnings
from pathlib import Path
from typing import Any

from loaders.files.folder import Folder
from loaders.formats.gguf.container import MAGIC
from loaders.formats.gguf.folder import CONFIG, GgufFolder
from loaders.tensors.sources import Source


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC


def detect(folder: Folder) -> bool:
    return isinstance(folder, GgufFolder)


def read_config(folder: GgufFolder, config_only: bool = False) -> dict[str, Any]:
    return folder.object(CONFIG)


def open_weights(folder: GgufFolder, config: dict[str, Any]) -> Source:
    widened = folder.weights.widened_counts
    if widened:
        counts = ", ".join(f"{count} of {type_name}" for type_name, count in sorted(widened.items()))
        warnings.warn(
            f"{folder.path} has tensors of types that zoo does not keep packed ({counts}); they are widened "
            "to the model's dtype, and take that much memory",
            stacklevel=1,
        )
    return folder.weights
