"""Writing a checkpoint shard by shard, such that an interrupted save leaves the earlier one whole.

Everything is written to a scratch folder and moved in under names that the earlier save does not use. One
rename, of the index or of the single weight file, then switches to the new weights. That file also names the
folder of the optimizer state, so the two cannot come apart.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from loaders.files import inside, read_object
from loaders.sources import weights_file

SHARD_BYTES = 2**30
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OPTIMIZER_FIELD = "zoo_optimizer"
_SCRATCH = ".zoo-saving"
# What belongs to one save, and goes when the next replaces it.
_REPLACED = re.compile(
    r"model(-\d+-of-\d+(-[0-9a-f]{8})?)?\.safetensors|model\.safetensors\.index\.json|optimizer-[0-9a-f]{8}"
    r"|quant(ize)?_config\.json"
)


class ShardWriter:
    """Holds one shard in memory at a time."""

    def __init__(self, folder: Path, shard_bytes: int, metadata: Mapping[str, str] | None = None) -> None:
        self.folder, self.shard_bytes = folder, shard_bytes
        self.metadata = {"format": "pt", **(metadata or {})}
        self.shards: list[list[str]] = []
        self.pending: dict[str, Tensor] = {}
        self.pending_bytes = self.total_bytes = 0

    def add(self, name: str, tensor: Tensor) -> None:
        if self.pending and self.pending_bytes + tensor.nbytes > self.shard_bytes:
            self._flush()
        self.pending[name] = tensor.contiguous()
        self.pending_bytes += tensor.nbytes

    def finish(self, suffix: str = "") -> Path:
        """Name the shards, each with `suffix`. Returns the file that a reader starts from."""
        self._flush()
        if len(self.shards) == 1:
            return (self.folder / "0.part").replace(self.folder / _SINGLE)
        files: dict[str, str] = {}
        for number, names in enumerate(self.shards):
            file = f"model-{number + 1:05}-of-{len(self.shards):05}{suffix}.safetensors"
            (self.folder / f"{number}.part").replace(self.folder / file)
            files |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": self.total_bytes, **self.metadata}, "weight_map": files}
        (self.folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")
        return self.folder / _INDEX

    def _flush(self) -> None:
        try:
            save_file(self.pending, self.folder / f"{len(self.shards)}.part", self.metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write weights in {self.folder}: {error}") from None
        self.shards.append(list(self.pending))
        self.total_bytes += self.pending_bytes
        self.pending, self.pending_bytes = {}, 0


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int = SHARD_BYTES) -> None:
    writer = ShardWriter(folder, shard_bytes)
    for name, tensor in tensors:
        writer.add(name, tensor)
    writer.finish()


class Export:
    """A save under way. Write to `weights`, `optimizer` and `scratch`, then `commit`, and always `close`."""

    def __init__(self, folder: Path, shard_bytes: int, with_optimizer: bool) -> None:
        self.folder, self.scratch = folder, folder / _SCRATCH
        self.token = secrets.token_hex(4)
        self.optimizer = self.scratch / f"optimizer-{self.token}"
        self.close()  # what a killed save left
        (self.optimizer if with_optimizer else self.scratch).mkdir(parents=True)
        metadata = {_OPTIMIZER_FIELD: self.optimizer.name} if with_optimizer else {}
        self.weights = ShardWriter(self.scratch, shard_bytes, metadata)

    def commit(self) -> None:
        earlier = {path.name for path in self.folder.iterdir() if _REPLACED.fullmatch(path.name)}
        start = self.weights.finish(f"-{self.token}" if earlier else "")
        for path in [*self.scratch.rglob("*"), self.scratch]:
            _sync(path)
        parts = [path for path in self.scratch.iterdir() if _REPLACED.fullmatch(path.name) and path != start]
        for path in [*parts, start]:
            path.replace(self.folder / path.name)
        # The config comes last, so that a first save does not look whole before it is.
        for path in sorted(self.scratch.rglob("*"), key=lambda path: path.name == "config.json"):
            if path.is_file():
                target = self.folder / path.relative_to(self.scratch)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
        _sync(self.folder)
        # Files that a reader starts from go before those that they name.
        for name in sorted(earlier - {start.name}, key=lambda name: name not in (_SINGLE, _INDEX)):
            path = self.folder / name
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def close(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)


def optimizer_folder(folder: Path) -> Path | None:
    """The optimizer state that was saved with a folder's current weights."""
    start = weights_file(folder)
    metadata = None
    if start.suffix == ".json":
        metadata = read_object(start).get("metadata")
    elif start.suffix == ".safetensors":
        with safe_open(start, "pt") as file:
            metadata = file.metadata()
    name = metadata.get(_OPTIMIZER_FIELD) if isinstance(metadata, dict) else None
    return inside(folder, name, start) if name else None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
