"""Builds the package's C sources on first use and calls them.

Every C entry point has the form `int name(const word *args)`, where a word is an 8-byte union of integer,
double and pointer, and returns 0 on success. One form means that any run of calls can be recorded and
replayed from C.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import struct
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from parallel.resources import usable_cores

Argument = Tensor | int | float | None
_DIGEST_BYTES = 32


class BuildError(RuntimeError):
    """The C sources could not be compiled."""


class _Recording(threading.local):
    # When set, is told of every call: the function, its packed words, and the arguments behind them.
    listener: Callable[[Any, bytes, tuple[Argument, ...]], None] | None = None


recording = _Recording()


def load_library(folder: Path, flags: Sequence[str] = ()) -> ctypes.CDLL:
    """Compile the C files of `folder`, or reuse the build of the same sources and flags."""
    command = (*shlex.split(os.environ.get("CC", "cc")), "-O3", "-shared", "-fPIC", *flags)
    digest = hashlib.sha256(repr((command, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(folder.glob("*.[ch]")):
        digest.update(source.read_bytes())
    name = f"{digest.hexdigest()[:24]}.so"
    # The cache only saves time, so we do without one that has no place or cannot be written.
    with suppress(OSError):
        library = _cache_folder() / name
        if not _is_whole(library):
            library.parent.mkdir(parents=True, exist_ok=True)
            with ExitStack() as locks:
                # Ranks start together, and one build serves all. Without a lock, each builds its own.
                with suppress(OSError, NotImplementedError):
                    locks.enter_context(FileLock(library.with_suffix(".lock")))
                if not _is_whole(library):
                    _build(command, folder, library)
        return ctypes.CDLL(str(library))
    return _load_uncached(command, folder, name)


def _cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if base.startswith("~"):
        raise FileNotFoundError("there is no home folder")
    return Path(base) / "zoo"


@functools.cache
def _load_uncached(command: tuple[str, ...], folder: Path, name: str) -> ctypes.CDLL:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            _build(command, folder, library := Path(scratch) / name)
            return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(f"cannot build {folder}: {error}") from error


def _build(command: Sequence[str], folder: Path, library: Path) -> None:
    """The file ends in a digest of the rest, which the dynamic loader passes over."""
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch) / library.name

        def run(*arguments: str | Path) -> None:
            done = subprocess.run([*command, *arguments], capture_output=True, text=True)
            if done.returncode:
                raise BuildError(f"{command[0]} failed on {folder}: {done.stderr.strip()}")

        sources = sorted(folder.glob("*.c"))
        objects = [Path(scratch) / f"{source.stem}.o" for source in sources]
        with ThreadPoolExecutor(usable_cores()) as compilers:
            list(compilers.map(lambda source, made: run("-c", source, "-o", made), sources, objects))
        run(*objects, "-o", built, "-lm")
        code = built.read_bytes()
        built.write_bytes(code + hashlib.sha256(code).digest())
        built.replace(library)


def _is_whole(library: Path) -> bool:
    """Loading a damaged library kills the process."""
    stored = library.read_bytes() if library.exists() else b""
    return stored[-_DIGEST_BYTES:] == hashlib.sha256(stored[:-_DIGEST_BYTES]).digest()


def call(function: Any, *arguments: Argument) -> int:
    """Call a C entry point. A tensor is passed as its address, and None as a null pointer."""
    if recording.listener is None:
        return function(_words(arguments))
    # A recording is told of these addresses, so it need not watch them being taken.
    with torch._C.DisableTorchFunction():
        words = _words(arguments)
        recording.listener(function, words, arguments)
    return function(words)


def _words(arguments: tuple[Argument, ...]) -> bytes:
    return struct.pack(
        "".join(["d" if type(argument) is float else "q" for argument in arguments]),
        *[argument.data_ptr() if isinstance(argument, Tensor) else argument or 0 for argument in arguments],
    )
