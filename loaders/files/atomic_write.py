"""Writing beside other processes: lock files, and files that appear whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold the lock file `path`, which stays behind only if the process is killed.

    If another process holds the lock, this waits for it. Given the message `refusal`, it raises instead.
    """
    lock = FileLock(path, blocking=refusal is None)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(refusal) from None
    with ExitStack() as stack:
        stack.callback(lock.release)
        # The file is removed before the lock is released. Whoever waits notices that, and makes a new one.
        stack.callback(_try_to_remove, path)
        yield


def _try_to_remove(path: Path) -> None:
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
    """Write a text file such that a reader sees either the old one or all of the new one."""
    with whole_file(path) as file:
        file.write(text.encode())
