"""Finding a checkpoint's folder, and reading its JSON files."""

import json
from pathlib import Path
from typing import Any

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "tokenizer.model.*"]
# In order of preference: only the first kind that a repository has is fetched.
_WEIGHT_FILES = [
    ["model.safetensors", "model[-.]*.safetensors", "adapter_model.safetensors"],
    ["pytorch_model*.bin", "adapter_model.bin"],
    ["*.safetensors"],
    ["consolidated*.pth"],
]
_MODULE_FILES = ["[0-9]*_*/*"]  # sentence-transformers keeps each module in a numbered folder
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "checkpoint-*"]


class CheckpointError(OSError, ValueError):
    """A checkpoint's files are damaged, or do not hold what its config describes."""


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    value = read_json(path)
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not {type(value).__name__}")
    return value


def inside(folder: Path, name: Any, listed_in: Path) -> Path:
    """The path of a file that another one lists. Links stay unresolved: the Hub's cache is made of them."""
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise CheckpointError(f"{listed_in} names {name!r}, which is not a file inside its folder")
    return folder / name


def download(repository: str, revision: str | None = None, weights: bool = True) -> Path:
    """The local folder of a Hub repository, with one kind of weight files if `weights`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class PatientBar(tqdm):
        """Shows nothing for files that are already in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    for patterns in _WEIGHT_FILES if weights else [[]]:
        wanted = _SMALL_FILES + _MODULE_FILES + patterns
        folder = Path(
            snapshot_download(
                repository,
                revision=revision,
                allow_patterns=wanted,
                ignore_patterns=_OTHER_RUNTIMES,
                tqdm_class=PatientBar,
            )
        )
        if any(any(folder.glob(pattern)) for pattern in patterns):
            break
    return folder
