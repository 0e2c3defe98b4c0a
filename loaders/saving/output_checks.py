"""Checks that keep a command's output from replacing its input or a model's files."""

import re
from pathlib import Path

from loaders.files import companions
from loaders.files.atomic_switch import current_folder
from loaders.files.folder import Folder, matching

_WEIGHT_FILE = re.compile(
    r"(adapter_|pytorch_)?model([-.].*)?\.(safetensors|bin|index\.json)|consolidated.*|params\.json|.*\.gguf"
)
_SETTINGS_FILE = re.compile(r"(.*_)?config\.json|tokenizer\.(json|model)|vocab\.json|modules\.json")
_OTHER_MODEL_FILES = ("train.json", "losses.jsonl", "optimizer.json", "config_sentence_transformers.json")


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


def _is_model_file(file: Path) -> bool:
    if file.suffix == ".gguf":  # it is a whole model by itself
        return True
    return _is_named_as_model_file(file.name) and _is_model_folder(file.parent)


def _is_named_as_model_file(name: str) -> bool:
    if _WEIGHT_FILE.fullmatch(name) or _SETTINGS_FILE.fullmatch(name):
        return True
    return any(matching([name], pattern) for pattern in (*companions.ALL, *_OTHER_MODEL_FILES))


def _is_model_folder(path: Path) -> bool:
    names = Folder(path).glob("*")
    return any(_SETTINGS_FILE.fullmatch(name) or name in ("params.json", "optimizer.json") for name in names)
