"""The files in a save's scratch folder that all ranks fill."""

import itertools
import os
import secrets
from pathlib import Path

from loaders.saving.blocks import Position

SCRATCH = ".zoo-saving"


class ScratchFiles:
    """Numbered files in the scratch folder of `folder`. Rank 0 makes them, and the others only fill them.

    Their names hold a random `token`. So a rank that finds one sees rank 0's own disk, and neither a message
    nor a rank that outlives a killed save can write to any other file.
    """

    def __init__(self, folder: Path, token: int | None = None) -> None:
        self.folder = folder
        self.token = secrets.randbits(128) if token is None else token
        self._numbers = itertools.count()

    def path(self, number: int) -> Path:
        return self.folder / SCRATCH / f"{self.token:032x}-{number:d}.part"

    def new_file(self, byte_count: int, head: bytes = b"") -> int:
        """Make a file that starts with `head`, and return its number."""
        number = next(self._numbers)
        with self.path(number).open("xb") as file:
            file.truncate(byte_count)
            file.write(head)
        return number


class Filler:
    """Writes into scratch files, and keeps the latest open. All is on the disk once `close` has returned."""

    def __init__(self, files: ScratchFiles) -> None:
        self.written_bytes = 0
        self.files = files
        self._file_number: int | None = None  # of the file that is open
        self._descriptor = -1

    def write(self, position: Position, data: memoryview) -> None:
        if position.file_number != self._file_number:
            self.close()
            # NFS writes back whole pages of a file that is open for reading too, over other hosts' bytes.
            self._descriptor = os.open(self.files.path(position.file_number), os.O_WRONLY)
            self._file_number = position.file_number
        done_bytes = 0
        while done_bytes < len(data):
            done_bytes += os.pwrite(self._descriptor, data[done_bytes:], position.offset + done_bytes)
        self.written_bytes += done_bytes

    def close(self) -> None:
        if self._file_number is None:
            return
        self._file_number = None
        try:
            os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)
