"""Writing beside other processes: locks, files that appear whole, and what an output must not replace."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from loaders.files.atomic_switch import current_folder
from loaders.files.folder import Folder, matching

_WEIGHTS = re.compile(
    r"(adapter_|pytorch_)?model([-.].*)?\.(safetensors|bin|index\.json)|consolidated.*|params\.json|.*\.gguf"
)
_SETTINGS = re.compile(r"(.*_)?config\.json|tokenizer\.(json|model)|vocab\.json|modules\.json")
_OWN_RECORDS = ("train.json", "losses.jsonl", "optimizer.json", "config_sentence_transformers.json")


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold the lock file `path`, which stays behind only if the process is killed.

    If another holds it, this waits, or raises with the message `refusal` if there is one.
    """
    lock = FileLock(path, blocking=refusal is None)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(refusal) from None
    with ExitStack() as stack:
        stack.callback(lock.release)
        # It goes while it is still held. Whoever waits for it notices that, and makes a new one.
        stack.callback(_remove, path)
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only if the block ends without an error."""
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout, cannot be replaced
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    with locked(path.with_name(f".{path.name}.lock")):
        try:
            with partial.open("wb") as file:
                if path.exists():
                    shutil.copymode(path, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with whole_file(path) as file:
        file.write(text.encode())


def weight_files(folder: Path) -> list[Path]:
    """The files in a folder that are named as weights are, those of a killed save included."""
    current = current_folder(folder)
    return [current.place(name) for name in current.glob("*") if _WEIGHTS.fullmatch(name)]


def check_output(output: Path, source: Path | None = None) -> None:
    """Refuse a file that cannot be written, that is the input `source`, or that is part of a model."""
    if output.is_dir():
        raise IsADirectoryError(f"the output {output} is a folder")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {output.parent} for {output.name}")
    if not output.is_file():
        return
    if source and source.exists() and output.samefile(source):
        raise ValueError(f"the output {output} is the input; name another file")
    if _is_of_a_model(output) or _is_of_a_model(output.resolve()):
        raise ValueError(f"the output {output} is a file of a model; name another file")


def _is_of_a_model(file: Path) -> bool:
    from loaders.files import companions  # it imports torch, for which `zoo --help` must not wait

    if file.suffix == ".gguf":  # it is a whole model by itself
        return True
    is_companion = any(matching([file.name], pattern) for pattern in (*companions.ALL, *_OWN_RECORDS))
    if not (is_companion or _WEIGHTS.fullmatch(file.name) or _SETTINGS.fullmatch(file.name)):
        return False
    beside = Folder(file.parent).glob("*")
    return any(_SETTINGS.fullmatch(name) or name in ("params.json", "optimizer.json") for name in beside)
