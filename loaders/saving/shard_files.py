"""Lays out a set of safetensors files before their values are known, so that many ranks can fill them."""

import json
import struct
from collections.abc import Collection, Mapping
from math import prod
from pathlib import Path
from typing import Any

from loaders.files.folder import Folder
from loaders.saving.blocks import Position
from loaders.saving.scratch import ScratchFiles
from loaders.tensors.files import SAFETENSORS_DTYPES, open_file
from loaders.tensors.samples import SHARD_DIGESTS_FIELD, shard_digest
from loaders.tensors.sources import Stored

SHARD_BYTES = 2**30
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}
_HEADER_LENGTH = struct.Struct("<Q")


class ShardFiles:
    """The shards that are to lie in `folder`. Until `finish`, each is one of the `scratch` files."""

    def __init__(
        self,
        folder: Path,
        scratch: ScratchFiles,
        shard_bytes: int,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self.folder = folder
        self.total_bytes = 0  # of the tensors
        self._scratch = scratch
        self._shard_bytes = shard_bytes
        self._metadata = {"format": "pt", **(metadata or {})}
        self._names_by_path: dict[Path, list[str]] = {}

    def lay_out(self, tensors: Mapping[str, Stored], flattened: Collection[str]) -> dict[str, Position]:
        """Make the files with their headers. Returns where each tensor starts, in the order of `tensors`.

        The headers of the tensors that are `flattened` join all axes but the first.
        """
        shards: list[dict[str, Stored]] = [{}]
        filled_bytes = 0
        for name, stored in tensors.items():
            if shards[-1] and filled_bytes + _byte_count(stored) > self._shard_bytes:
                shards.append({})
                filled_bytes = 0
            matrix = Stored((*stored.shape[:1], prod(stored.shape[1:])), stored.dtype)
            shards[-1][name] = matrix if name in flattened else stored
            filled_bytes += _byte_count(stored)
        positions: dict[str, Position] = {}
        for shard in shards:
            positions |= self._create(shard)
        return positions

    def _create(self, tensors: Mapping[str, Stored]) -> dict[str, Position]:
        header: dict[str, Any] = {"__metadata__": self._metadata}
        data_bytes = 0
        # The format allows no gaps, so the widest dtypes go first to keep every tensor aligned.
        for name in sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name)):
            stored = tensors[name]
            if stored.dtype not in _DTYPE_NAMES:
                raise ValueError(f"{name} is {stored.dtype}, which cannot be saved")
            offsets = [data_bytes, data_bytes + _byte_count(stored)]
            header[name] = {
                "dtype": _DTYPE_NAMES[stored.dtype],
                "shape": stored.shape,
                "data_offsets": offsets,
            }
            data_bytes += _byte_count(stored)
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _HEADER_LENGTH.size)
        head = _HEADER_LENGTH.pack(len(text)) + text

        number = self._scratch.new_file(len(head) + data_bytes, head)
        self._names_by_path[self._scratch.path(number)] = list(tensors)
        self.total_bytes += data_bytes
        return {name: Position(number, len(head) + header[name]["data_offsets"][0]) for name in tensors}

    def finish(self, suffix: str = "") -> Path:
        """Name the filled shards, each with `suffix`. Returns the file that a reader starts from."""
        count = len(self._names_by_path)
        if count == 1:
            [path] = self._names_by_path
            return path.replace(self.folder / SINGLE_FILE)
        weight_map: dict[str, str] = {}
        digests = {}
        for number, (path, names) in enumerate(self._names_by_path.items(), 1):
            file = f"model-{number:05}-of-{count:05}{suffix}.safetensors"
            path.replace(self.folder / file)
            weight_map |= dict.fromkeys(names, file)
            digests[file] = shard_digest(open_file(Folder(self.folder), file))
        # The digests let hosts that each have only some shards tell that those are of one save.
        metadata = {"total_size": self.total_bytes, **self._metadata, SHARD_DIGESTS_FIELD: digests}
        index = {"metadata": metadata, "weight_map": weight_map}
        (self.folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
        return self.folder / INDEX


def _byte_count(stored: Stored) -> int:
    return prod(stored.shape) * stored.dtype.itemsize
