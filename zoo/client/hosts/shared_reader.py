"""Has each launched rank open only the shards that it reads, and learn of the others from their readers."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

import torch

from loaders.errors import CheckpointError, listing
from loaders.formats.peft import trained_base
from loaders.names import unwrapped
from loaders.tensors.load import pieces_of
from loaders.tensors.shards import UNOPENED, PartlyAtHand, Unopened
from loaders.tensors.sources import Source, Stored
from loaders.tensors.views import Joined
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.needs import needed_names
from zoo.checkpoint.precision import commonest_dtype
from zoo.checkpoint.reader import TensorReader
from zoo.checkpoint.tensors import SaveOnlyTensors
from zoo.client.hosts import agreement
from zoo.client.hosts.agreement import Contents, Identity
from zoo.client.hosts.callers import Callers
from zoo.definition.blueprint import Blueprint


class SharedReader(TensorReader):
    """Reads the tensors of this rank's `checkpoint` for it. Every rank must make the same calls.

    The cut decides which shards a rank needs, so `source` is there only once `open` has been given the cut.
    """

    def __init__(self, checkpoint: Checkpoint, callers: Callers) -> None:
        super().__init__(checkpoint.reader.open_all)
        self._checkpoint = checkpoint
        self._callers = callers
        self._shards = checkpoint.find_shards()
        self._is_partial = callers.pool(
            Identity.of(checkpoint, self._shards), agreement.require_same_identity
        )
        self._source: Source | None = None
        self._presumed_dtype: torch.dtype | None = None  # if one shard had to stand for all
        self._unopened_names: list[str] = []  # of the tensors in shards that no rank has opened

    @property
    def source(self) -> Source:
        assert self._source is not None, "the tensors are asked for before the cut is known"
        return self._source

    def headers_for_dtype(self) -> Mapping[str, Stored]:
        """Those of the shard with the embedding, which rank 0 needs wherever the cut is."""
        family = self._checkpoint.family
        keys = [f"{family.table_key}.weight"]
        names = [name for name in self._all_names() if family.naming.key(name, keys)]
        headers = self._headers_beside(names or self._all_names()[:1], opener=0, purpose="the embedding")
        self._presumed_dtype = commonest_dtype(headers)
        return headers

    def headers_for_value_head(self) -> Mapping[str, Stored]:
        """Those of the shards with the head, which the last rank needs wherever the cut is."""
        keys = [f"{key}.{part}" for key in self._checkpoint.family.value_keys for part in ("weight", "bias")]
        names = [name for name in self._all_names() if unwrapped(name) in keys]
        return self._headers_beside(names, opener=self._callers.size - 1, purpose="the value head")

    def digest(self) -> str:
        """Each rank gives the first rows of those sampled tensors that it has."""
        source = self.source
        names = trained_base.sampled_names(source)
        own_rows = {name: trained_base.first_row(source, name) for name in names if self._can_read(name)}
        return self._callers.pool(own_rows, lambda rows: trained_base.rows_digest(source, _union(rows)))

    def open(self, blueprint: Blueprint, draft_layers: Blueprint | None, needs_all: bool) -> None:
        """Fetch and open this rank's shards, and learn the headers of the others.

        `draft_layers` is given if this rank holds the checkpoint's own. With `needs_all`, the ranks also
        open the shards that none of them reads.
        """
        files = self._needed_files(blueprint, draft_layers)
        purpose = _holdings(blueprint, self._callers.rank)
        self._require_listed(files, purpose)
        leftover_files, is_divided = self._divide_leftovers(files, needs_all)
        files += leftover_files
        self._callers.pool(agreement.choices(self._checkpoint, blueprint), agreement.require_same_choices)
        self._callers.run(partial(self._download, files, purpose))

        shards = self._shards
        if shards:
            shards.open(files)
            if self._is_partial:
                shards.require_saved_together(files)
        at_hand = shards.at_hand if shards else self.whole
        contents = Contents.of(at_hand, shards, with_copies=is_divided)
        headers, copies = self._callers.pool(contents, agreement.merged_contents)
        self._require_presumed_dtype(headers)

        self._source = at_hand
        if shards:
            self._unopened_names = [name for name in shards.file_of if name not in headers]
            tensors = {name: headers.get(name, UNOPENED) for name in shards.file_of}
            self._source = PartlyAtHand(tensors, at_hand, copies)

    def kept_part(self, save_only: SaveOnlyTensors, blueprint: Blueprint) -> SaveOnlyTensors:
        """The save-only tensors that this rank keeps. Each goes to the first rank that can read it."""
        rank = self._callers.rank
        out_of_reach = {unwrapped(name) for name in self.source.tensors if not self._can_read(name)}
        held_keys = {form.key for piece in pieces_of(blueprint.sketch_rank(rank)) for form in piece.forms}
        readable = save_only.readable_names(out_of_reach, held_keys)
        keepers = self._callers.pool(dict.fromkeys(readable, rank), _union)

        unopened = None
        if self._shards and rank == 0:
            names = [name for name in self._unopened_names if unwrapped(name) in save_only.source.tensors]
            from_shards = Unopened(self._shards, names)
            unopened = Joined({unwrapped(name): (from_shards, name) for name in names})
        return save_only.kept_by(rank, [name for name in readable if keepers[name] == rank], unopened)

    def _all_names(self) -> list[str]:
        return list(self._shards.file_of if self._shards else self.whole.tensors)

    def _can_read(self, name: str) -> bool:
        return not isinstance(self._source, PartlyAtHand) or self._source.can_read(name)

    def _headers_beside(self, names: Collection[str], opener: int, purpose: str) -> dict[str, Stored]:
        """The headers of the files that hold `names`, which only the rank `opener` opens."""
        headers: dict[str, Stored] = {}
        if self._callers.rank == opener and self._shards:
            files = self._shards.files_of(names)
            self._require_listed(files, purpose)
            self._shards.open(files)
            headers = self._shards.at_hand.tensors
        elif self._callers.rank == opener:
            headers = self.whole.tensors
        return self._callers.pool(headers, _union)

    def _needed_files(self, blueprint: Blueprint, draft_layers: Blueprint | None) -> list[str]:
        if self._shards is None:
            return []
        untied_keys = self._checkpoint.untied_keys
        needed = needed_names(self._shards.file_of, blueprint, self._callers.rank, untied_keys, draft_layers)
        return self._shards.files_of(needed)

    def _require_listed(self, files: Collection[str], purpose: str) -> None:
        """Refuse files that are neither in this rank's folder nor in its repository."""
        if self._shards is None:
            return
        folder = self._shards.folder
        absent = [file for file in files if not folder.has(file)]
        if absent:
            raise CheckpointError(
                f"{folder.path} lacks {listing(absent)}, which {self._callers.name} needs for {purpose}"
            )

    def _divide_leftovers(self, needed_files: list[str], needs_all: bool) -> tuple[list[str], bool]:
        """This rank's part of the shards that no rank needs, and whether any rank does without any shard.

        Such a shard goes to the first rank that has it on disk, or else with `needs_all` to rank 0.
        """
        shards = self._shards
        if shards is None:
            _, is_divided = self._callers.pool(_Reach(self._callers.rank, [], []), _leftover_holders)
            return [], is_divided
        rank = self._callers.rank
        other_files = [file for file in shards.files if file not in needed_files]
        reach = _Reach(
            rank, shards.names_of(other_files), shards.names_of(filter(shards.is_on_disk, other_files))
        )
        holders, is_divided = self._callers.pool(reach, _leftover_holders)
        takes_homeless = needs_all and rank == 0
        names = [
            name for name, holder in holders.items() if holder == rank or (holder is None and takes_homeless)
        ]
        files = shards.files_of(names)
        self._require_listed(files, "training or an adapter, unless another host has it")
        return files, is_divided

    def _download(self, files: list[str], purpose: str) -> None:
        if self._shards is None:
            _ = self.whole  # opening the tensors downloads their files
            return
        try:
            self._shards.folder.fetch(files)
        except OSError as error:
            absent = [file for file in files if not self._shards.is_on_disk(file)]
            raise type(error)(
                f"{self._callers.name} could not download {listing(absent)} for {purpose}: {error}"
            ) from error.__cause__

    def _require_presumed_dtype(self, headers: Mapping[str, Stored]) -> None:
        dtype = commonest_dtype(headers)
        if self._presumed_dtype not in (None, dtype):
            raise CheckpointError(
                f"the config names no dtype, and the embedding's shard is mostly {self._presumed_dtype} "
                f"while the checkpoint is mostly {dtype}; pass dtype="
            )


class _Reach(NamedTuple):
    rank: int
    unneeded: list[str]  # the names of the tensors in shards that the rank does not need
    on_disk: list[str]  # those of them that it has anyway


def _leftover_holders(reaches: Mapping[str, _Reach]) -> tuple[dict[str, int | None], bool]:
    """For each tensor that no rank needs, the first that has it. Also whether any rank does without any."""
    leftovers = set.intersection(*(set(reach.unneeded) for reach in reaches.values()))
    holders = _union({sender: dict.fromkeys(own.on_disk, own.rank) for sender, own in reaches.items()})
    is_divided = any(reach.unneeded for reach in reaches.values())
    return {name: holders.get(name) for name in leftovers}, is_divided


def _union(by_sender: Mapping[str, dict]) -> dict:
    """The entries of all ranks. Where several have one, it is the first rank's."""
    union: dict = {}
    for entries in by_sender.values():
        union = entries | union
    return union


def _holdings(blueprint: Blueprint, rank: int) -> str:
    """What a rank holds, such as "the embedding and layers 0 to 11"."""
    layout = blueprint.layout
    numbers = layout.range_numbers(layout.coordinates(rank).pp)
    parts = ["the embedding"] if 0 in numbers else []
    for layers in filter(None, layout.layer_ranges(rank)):
        parts.append(f"layers {layers[0]} to {layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}")
    if layout.range_count - 1 in numbers:
        parts.append("the head")
    return " and ".join(parts) or "no layers"
