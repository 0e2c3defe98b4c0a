"""Checks that keep a command's output from replacing its input or a model's files."""

import re
from collections.abc import Mapping
from pathlib import Path

from loaders.files import companions
from loaders.files.atomic_switch import current_folder
from loaders.files.folder import Folder, matching

_WEIGHT_FILE = re.compile(
    r"(adapter_|pytorch_)?model([-.].*)?\.(safetensors|bin|index\.json)|consolidated.*|params\.json|.*\.gguf"
)
_SETTINGS_FILE = re.compile(r"(.*_)?config\.json|tokenizer\.(json|model)|vocab\.json|modules\.json")
_OTHER_MODEL_FILES = ("optimizer.json", "config_sentence_transformers.json")
_PLAIN_NAME = re.compile(r"[^./\0][^/\0]*")
_RUN_FILES = ("train.json", "losses.jsonl")


def weight_files(folder: Path) -> list[Path]:
    """The files in a folder that are named as weights are, those of a killed save included."""
    current = current_folder(folder)
    return [current.place(name) for name in current.glob("*") if _WEIGHT_FILE.fullmatch(name)]


def check_output(output: Path, source: Path | None = None) -> None:
    """Refuse an output that cannot be written, that is the input `source`, or that is part of a model."""
    if output.is_dir():
        raise IsADirectoryError(f"the output {output} is a folder")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {output.parent} for {output.name}")
    if not output.is_file():
        return
    if source and source.exists() and output.samefile(source):
        raise ValueError(f"the output {output} is the input; name another file")
    if _is_model_file(output) or _is_model_file(output.resolve()):
        raise ValueError(f"the output {output} is a file of a model; name another file")


def check_extra_files(files: object) -> None:
    """Refuse `extra_files` of a save that are not plain files beside the model."""
    if not isinstance(files, Mapping):
        raise ValueError(f"extra_files must map file names to bytes, not {files!r:.80}")
    for name, data in files.items():
        if not isinstance(name, str) or not _PLAIN_NAME.fullmatch(name):
            raise ValueError(f"extra_files has {name!r:.80}, which is not the name of a plain, visible file")
        if name.endswith(".safetensors") or _is_named_as_model_file(name):
            raise ValueError(f"extra_files has {name}, which would be read as a part of the model")
        if not isinstance(data, bytes):
            raise ValueError(f"extra_files must have bytes for {name}, not a {type(data).__name__}")


def _is_model_file(file: Path) -> bool:
    if file.suffix == ".gguf":  # it is a whole model by itself
        return True
    is_named_so = file.name in _RUN_FILES or _is_named_as_model_file(file.name)
    return is_named_so and _is_model_folder(file.parent)


def _is_named_as_model_file(name: str) -> bool:
    if _WEIGHT_FILE.fullmatch(name) or _SETTINGS_FILE.fullmatch(name):
        return True
    return any(matching([name], pattern) for pattern in (*companions.ALL, *_OTHER_MODEL_FILES))


def _is_model_folder(path: Path) -> bool:
    names = Folder(path).glob("*")
    return any(_SETTINGS_FILE.fullmatch(name) or name in ("params.json", "optimizer.json") for name in names)
