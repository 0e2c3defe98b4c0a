"""Writing a checkpoint such that an interrupted save leaves the earlier one whole.

Everything is written to a scratch folder, and then switched in. Other tools know nothing of a switch, so the
weights get names that the earlier save does not use, and the index or the single weight file decides which
they see. That file also names the folder of the optimizer state, so the two cannot come apart.
"""

import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loaders.files.atomic_switch import SWITCHING, current_folder, finish_switch, switch
from loaders.files.atomic_write import locked
from loaders.files.folder import Folder
from loaders.files.listed_names import inside
from loaders.formats import peft, transformers
from loaders.saving.model_files import entry_files, model_files, optimizer_states, saved_weights
from loaders.saving.scratch import SCRATCH, ScratchFiles
from loaders.saving.shard_files import INDEX, SHARD_BYTES, SINGLE_FILE, ShardFiles
from loaders.tensors.files import SafetensorsFile
from loaders.tensors.folders import weights_file

_OPTIMIZER_FIELD = "zoo_optimizer"  # in the weights' metadata, it names the folder of the optimizer state
_LOCK = ".zoo-saving.lock"


@contextmanager
def saving_to(folder: Path) -> Iterator[None]:
    """Keep other saves out of `folder`, after finishing or dropping what a killed one has left."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / _LOCK):
        finish_switch(folder)
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
        try:
            yield
        finally:
            shutil.rmtree(folder / SCRATCH, ignore_errors=True)


def tidy(folder: Path) -> None:
    """Finish or drop what a killed save has left, so that other tools read what zoo reads."""
    if any((folder / name).exists() for name in (_LOCK, SCRATCH, SWITCHING)):
        with saving_to(folder):
            pass


class Export:
    """A save that is under way, within `saving_to`.

    Fill the shards `weights` and `optimizer`, write the model's other files in the folder `scratch`, and then
    call `commit`.
    """

    def __init__(
        self, folder: Path, shard_bytes: int, with_optimizer: bool, is_adapter: bool = False
    ) -> None:
        self.folder = folder
        self.is_adapter = is_adapter
        self.save_id = secrets.token_hex(4)  # keeps this save's names apart from an earlier one's
        self.scratch = folder / SCRATCH
        self.scratch.mkdir()
        self.files = ScratchFiles(folder)
        self.optimizer = None
        metadata = {}
        if with_optimizer:
            self.optimizer = ShardFiles(self.scratch / f"optimizer-{self.save_id}", self.files, SHARD_BYTES)
            self.optimizer.folder.mkdir()
            metadata[_OPTIMIZER_FIELD] = self.optimizer.folder.name
        if is_adapter:
            shard_bytes = sys.maxsize  # PEFT reads an adapter from one file
        self.weights = ShardFiles(self.scratch, self.files, shard_bytes, metadata)

    def commit(self) -> None:
        """Make what was written the folder's only model."""
        folder = Folder(self.folder)
        old_weights = {*saved_weights(folder), *optimizer_states(folder)}
        old_files = old_weights.union(model_files(folder))
        new_weights = self._finish_weights(folder, suffix=f"-{self.save_id}" if old_files else "")
        new_others = self._files_other_than(new_weights)
        stale = old_files.difference(new_weights, new_others)
        others_are_unchanged = all(
            _have_same_bytes(self.scratch / name, self.folder / name) for name in new_others
        )
        if others_are_unchanged and stale <= old_weights:
            # Only the weights change, so one step takes every reader from the old model to the new.
            new = new_weights
            withdrawn = []
        else:
            new = [*new_weights, *new_others]
            withdrawn = [name for name in entry_files(folder) if name in stale or name in new]
        switch(self.folder, self.scratch, new, sorted(stale, key=_deletion_order), withdrawn)

    def _finish_weights(self, folder: Folder, suffix: str) -> list[str]:
        """The names of the optimizer's state and of the weights, in the order in which they are to appear."""
        start = self.weights.finish(suffix)
        if self.is_adapter:
            start = start.replace(self.scratch / peft.WEIGHTS)
        state = []
        if self.optimizer:
            self.optimizer.finish()
            state.append(self.optimizer.folder.name)
        shards = [name for name in saved_weights(Folder(self.scratch)) if name != start.name]
        if folder.has(SINGLE_FILE):
            # Readers still take the old single file. Without an index, some would add the new shards to it.
            return [*state, start.name, *shards]
        return [*state, *shards, start.name]

    def _files_other_than(self, weights: list[str]) -> list[str]:
        files = (path.relative_to(self.scratch) for path in self.scratch.rglob("*") if path.is_file())
        return sorted(file.as_posix() for file in files if file.parts[0] not in weights)


def _have_same_bytes(new: Path, old: Path) -> bool:
    return old.is_file() and old.stat().st_size == new.stat().st_size and old.read_bytes() == new.read_bytes()


def _deletion_order(name: str) -> tuple[int, str]:
    if name == SINGLE_FILE:
        return 0, name  # it goes before the optimizer state that it names
    if name == INDEX:
        return 2, name  # it goes after its shards, which some readers would otherwise mix with the new ones
    return 1, name


def optimizer_folder(path: Path) -> Path | None:
    """The optimizer state that was saved with a folder's current weights, if any was."""
    folder = current_folder(path)
    is_adapter = folder.has(peft.WEIGHTS) and not transformers.has_weights(folder)
    start = peft.WEIGHTS if is_adapter else weights_file(folder)
    metadata = None
    if start.endswith(".json"):
        metadata = folder.object(start).get("metadata")
    elif start.endswith(".safetensors"):
        metadata = SafetensorsFile(folder.weight_file(start)).metadata
    name = metadata.get(_OPTIMIZER_FIELD) if isinstance(metadata, dict) else None
    if not name:
        return None
    pending = path / SWITCHING / inside(name, path / start)
    return pending if pending.is_dir() else path / name
