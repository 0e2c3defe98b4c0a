"""A checkpoint in shards, of which this machine may have only some."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from loaders.errors import CheckpointError, HeldElsewhereError
from loaders.files.folder import Folder
from loaders.files.listed_names import inside
from loaders.tensors.files import open_file
from loaders.tensors.samples import SHARD_DIGESTS_FIELD, shard_digest
from loaders.tensors.sources import Source, Stored
from loaders.tensors.views import Joined
from parallel.placement import Index

# Stands for the shape and dtype of a tensor whose shard nobody has opened. No weight of a model is such.
UNOPENED = Stored((), torch.float32)


def listed_shards(folder: Folder, index: str) -> dict[str, str]:
    """The file of each tensor, as the index of shards gives it."""
    index_path = folder.path / index
    weight_map = folder.object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{index_path} has no weight_map")
    return {name: inside(file, index_path) for name, file in weight_map.items()}


class Shards:
    """The files that the index `index` lists. None of them is downloaded or opened until it is asked for."""

    def __init__(self, folder: Folder, index: str) -> None:
        self.folder = folder
        self.index = index
        self.file_of = listed_shards(folder, index)
        self.names_in: dict[str, list[str]] = {file: [] for file in sorted(set(self.file_of.values()))}
        for name, file in self.file_of.items():
            self.names_in[file].append(name)
        self.opened: dict[str, Source] = {}  # by file

    @property
    def files(self) -> list[str]:
        return list(self.names_in)

    @property
    def at_hand(self) -> Joined:
        """The tensors of the shards that are open."""
        opened = self.opened
        return Joined({name: (opened[file], name) for name, file in self.file_of.items() if file in opened})

    def files_of(self, names: Iterable[str]) -> list[str]:
        return sorted({self.file_of[name] for name in names})

    def names_of(self, files: Iterable[str]) -> list[str]:
        return [name for file in files for name in self.names_in[file]]

    def is_on_disk(self, file: str) -> bool:
        """Unlike `Folder.has`, this leaves the snapshot alone: another process may yet download the file."""
        return self.folder.place(file).is_file()

    def open(self, files: Collection[str]) -> None:
        """Download any of the files that the Hub has yet to give, and read their headers."""
        for file in files:
            if not self.folder.has(file):
                raise CheckpointError(f"{self.folder.path / self.index} names {file!r}, which is absent")
        self.folder.fetch(files)
        for file in files:
            if file not in self.opened:
                self.opened[file] = self._checked(open_file(self.folder, file), file)

    def spare(self, file: str) -> Source | None:
        """A shard that this rank does not load, if it is on disk anyway and is not damaged."""
        if not self.is_on_disk(file):
            return None
        # The file may be a copy that is still growing, so the load's snapshot must not watch it.
        place = self.folder.place(file)
        try:
            return self._checked(open_file(Folder(place.parent), place.name), file)
        except OSError:
            return None

    def require_saved_together(self, files: Iterable[str]) -> None:
        """Refuse any of these open shards that is not the one that zoo saved with the index."""
        digests = self.folder.fields(self.index).section("metadata").section(SHARD_DIGESTS_FIELD).fields
        for file in files:
            if file in digests and digests[file] != shard_digest(self.opened[file]):
                raise CheckpointError(
                    f"{self.folder.path / file} holds other weights than were saved with {self.index}"
                )

    def _checked(self, shard: Source, file: str) -> Source:
        for name in self.names_in[file]:
            if name not in shard.tensors:
                index_path = self.folder.path / self.index
                raise CheckpointError(f"{index_path} places {name} in {file}, which does not hold it")
        return shard


class PartlyAtHand(Source):
    """All of a checkpoint's `tensors`, of which only those `at_hand` and the small `copies` can be read."""

    def __init__(self, tensors: Mapping[str, Stored], at_hand: Source, copies: Mapping[str, Tensor]) -> None:
        self.tensors = dict(tensors)
        self._at_hand = at_hand
        self._copies = copies

    def can_read(self, name: str) -> bool:
        return name in self._at_hand.tensors or name in self._copies

    def read(self, name: str, index: Index = ()) -> Tensor:
        if name in self._at_hand.tensors:
            return self._at_hand.read(name, index)
        if name in self._copies:
            return self._copies[name][index]
        raise HeldElsewhereError(f"{name} is in a shard that this host has not opened")


class Unopened(Source):
    """The tensors `names`, whose shards no host has opened. Reading one downloads its shard."""

    def __init__(self, shards: Shards, names: Iterable[str]) -> None:
        self.tensors = dict.fromkeys(names, UNOPENED)
        self._shards = shards

    def read(self, name: str, index: Index = ()) -> Tensor:
        file = self._shards.file_of[name]
        if not self._shards.folder.has(file):
            raise CheckpointError(f"no host had {file} when the model was loaded")
        self._shards.open([file])
        return self._shards.opened[file].read(name, index)
