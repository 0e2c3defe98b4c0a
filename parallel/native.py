"""Builds the package's C sources on first use and calls them.

Every C entry point has the form `int name(const word *args)`, where a word is an 8-byte union of integer,
double and pointer, and returns 0 on success. One form means that any run of calls can be recorded and
replayed from C.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import struct
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

Argument = Tensor | int | float | None


class BuildError(RuntimeError):
    """The C sources could not be compiled."""


class _Recording(threading.local):
    # When set, is told of every call: the function, its packed words, and the arguments behind them.
    listener: Callable[[Any, bytes, tuple[Argument, ...]], None] | None = None


recording = _Recording()


def load_library(folder: Path, flags: Sequence[str] = ()) -> ctypes.CDLL:
    """Compile the C files of `folder`, or reuse the build of the same sources and flags."""
    command = [*shlex.split(os.environ.get("CC", "cc")), "-O3", "-shared", "-fPIC", *flags]
    digest = hashlib.sha256(repr((command, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(folder.glob("*.[ch]")):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zoo"
    library = cache / f"{digest.hexdigest()[:24]}.so"
    try:
        if not library.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                built = Path(scratch) / library.name
                command += [*map(str, sorted(folder.glob("*.c"))), "-o", str(built), "-lm"]
                subprocess.run(command, check=True, capture_output=True, text=True)
                built.replace(library)
        return ctypes.CDLL(str(library))
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} failed on {folder}: {error.stderr.strip()}") from error
    except OSError as error:
        raise BuildError(f"cannot build {folder}: {error}") from error


def call(function: Any, *arguments: Argument) -> int:
    """Call a C entry point. A tensor is passed as its address, and None as a null pointer."""
    words = struct.pack(
        "".join(["d" if type(argument) is float else "q" for argument in arguments]),
        *[argument.data_ptr() if isinstance(argument, Tensor) else argument or 0 for argument in arguments],
    )
    if recording.listener is not None:
        recording.listener(function, words, arguments)
    return function(words)
