"""Writing a checkpoint shard by shard, such that an interrupted save leaves the earlier one whole.

Everything is written to a scratch folder, and then switched in. Other tools know nothing of a switch, so the
weights get names that the earlier save does not use, and the index or the single weight file decides which
they see. That file also names the folder of the optimizer state, so the two cannot come apart.
"""

import json
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from loaders.files.atomic_switch import SWITCHING, current_folder, finish_switch, switch
from loaders.files.folder import Folder
from loaders.files.stored_file import inside
from loaders.formats import peft, transformers
from loaders.saving import ownership
from loaders.saving.outputs import locked
from loaders.tensors.sources import SafetensorsFile, weights_file

SHARD_BYTES = 2**30
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OPTIMIZER_FIELD = "zoo_optimizer"
_SCRATCH, _LOCK = ".zoo-saving", ".zoo-saving.lock"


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


@contextmanager
def saving_to(folder: Path) -> Iterator[None]:
    """Keep other saves out of `folder`, after finishing or dropping what a killed one has left."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / _LOCK):
        finish_switch(folder)
        shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
        try:
            yield
        finally:
            shutil.rmtree(folder / _SCRATCH, ignore_errors=True)


def tidy(folder: Path) -> None:
    """Finish or drop what a killed save has left, so that other tools read what zoo reads."""
    if any((folder / name).exists() for name in (_LOCK, _SCRATCH, SWITCHING)):
        with saving_to(folder):
            pass


class Export:
    """A save under way, within `saving_to`. Write to `weights`, `optimizer` and `scratch`, then `commit`."""

    def __init__(
        self, folder: Path, shard_bytes: int, with_optimizer: bool, is_adapter: bool = False
    ) -> None:
        self.folder, self.scratch, self.is_adapter = folder, folder / _SCRATCH, is_adapter
        self.token = secrets.token_hex(4)
        self.optimizer = self.scratch / f"optimizer-{self.token}"
        (self.optimizer if with_optimizer else self.scratch).mkdir(parents=True)
        metadata = {_OPTIMIZER_FIELD: self.optimizer.name} if with_optimizer else {}
        self.weights = ShardWriter(self.scratch, sys.maxsize if is_adapter else shard_bytes, metadata)

    def commit(self) -> None:
        """Make what was written the folder's only model."""
        folder = Folder(self.folder)
        earlier_weights = {*ownership.saved_weights(folder), *ownership.optimizer_states(folder)}
        earlier = earlier_weights.union(ownership.model_files(folder))
        weights = self._finish_weights(folder, f"-{self.token}" if earlier else "")
        others = self._other_files(weights)
        stale = earlier.difference(weights, others)
        unchanged = all(_same_bytes(self.scratch / name, self.folder / name) for name in others)
        if unchanged and stale <= earlier_weights:
            # Only the weights change, so one step takes every reader from the old model to the new.
            new, withdrawn = weights, []
        else:
            new = [*weights, *others]
            withdrawn = [name for name in ownership.entry_files(folder) if name in stale or name in new]
        switch(self.folder, self.scratch, new, sorted(stale, key=_deleted_when), withdrawn)

    def _finish_weights(self, folder: Folder, suffix: str) -> list[str]:
        """The names of the optimizer's state and of the weights, in the order in which they are to appear."""
        start = self.weights.finish(suffix)
        if self.is_adapter:
            start = start.replace(self.scratch / peft.WEIGHTS)
        state = [self.optimizer.name] if self.optimizer.exists() else []
        shards = [name for name in ownership.saved_weights(Folder(self.scratch)) if name != start.name]
        if folder.has(_SINGLE):
            # Readers still take that file. Without an index, some would take it together with the shards.
            return [*state, start.name, *shards]
        return [*state, *shards, start.name]

    def _other_files(self, weights: list[str]) -> list[str]:
        files = (path.relative_to(self.scratch) for path in self.scratch.rglob("*") if path.is_file())
        return sorted(file.as_posix() for file in files if file.parts[0] not in weights)


def _same_bytes(new: Path, old: Path) -> bool:
    return old.is_file() and old.stat().st_size == new.stat().st_size and old.read_bytes() == new.read_bytes()


def _deleted_when(name: str) -> tuple[bool, bool, str]:
    """A single file goes before its optimizer state, and an index after the shards that it keeps apart."""
    return name == _INDEX, name != _SINGLE, name


def optimizer_folder(path: Path) -> Path | None:
    """The optimizer state that was saved with a folder's current weights."""
    folder, metadata = current_folder(path), None
    is_adapter = folder.has(peft.WEIGHTS) and not transformers.has_weights(folder)
    start = peft.WEIGHTS if is_adapter else weights_file(folder)
    if start.endswith(".json"):
        metadata = folder.object(start).get("metadata")
    elif start.endswith(".safetensors"):
        metadata = SafetensorsFile(folder.weight_file(start)).metadata
    name = metadata.get(_OPTIMIZER_FIELD) if isinstance(metadata, dict) else None
    if not name:
        return None
    pending = path / SWITCHING / inside(name, path / start)
    return pending if pending.is_dir() else path / name
