"""Has each launched rank open only the shards that it reads, and learn of the others from their readers."""

from collections.abc import Collection, Mapping
from functools import partial
from math import prod

import torch

from loaders.errors import CheckpointError, listing
from loaders.formats.peft import trained_base
from loaders.names import unwrapped
from loaders.tensors.load import pieces_of
from loaders.tensors.samples import sample_digest, spread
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

# Tensors up to this size, such as a quantised layer's settings and the KV scales, are sent to every rank.
_SMALL_BYTES = 1024
_SAMPLED_TENSORS = 1024  # in all, with the same number from each shard
_LEAST_SAMPLED_IN_A_SHARD = 16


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
        if needs_all:
            files += self._leftover_files(files)
        agreed = (
            blueprint.layout,
            blueprint.task,
            blueprint.expert_parallel,
            list(blueprint.inventory.shapes),
        )
        self._callers.run(partial(self._download, files, purpose), agreed)

        if self._shards:
            self._shards.open(files)
            if self._is_partial:
                self._shards.require_saved_together(files)
            self._shards.open_spares()
        at_hand = self._shards.at_hand if self._shards else self.whole
        is_any_lacking = self._callers.pool(len(at_hand.tensors) < len(self._all_names()), _is_any)
        contents = self._contents(at_hand, with_copies=is_any_lacking)
        headers, copies = self._callers.pool(contents, agreement.merged_contents)
        if self._presumed_dtype not in (None, commonest_dtype(headers)):
            raise CheckpointError(
                f"the config names no dtype, and the embedding's shard is mostly {self._presumed_dtype} "
                f"while the checkpoint is mostly {commonest_dtype(headers)}; pass dtype="
            )

        self._source = at_hand
        if self._shards:
            names = self._shards.file_of
            self._unopened_names = [name for name in names if name not in headers]
            self._source = PartlyAtHand(
                {name: headers.get(name, UNOPENED) for name in names}, at_hand, copies
            )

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
        names = self._shards.file_of
        needed = needed_names(names, blueprint, self._callers.rank, self._checkpoint.untied_keys)
        if draft_layers:
            needed |= needed_names(names, draft_layers, rank=0)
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

    def _leftover_files(self, needed_files: list[str]) -> list[str]:
        """This rank's part of the shards that no rank needs. Rank 0 takes those that none has on disk."""
        shards = self._shards
        rank = self._callers.rank
        on_disk = filter(shards.is_on_disk, shards.files) if shards else []
        needed_by_any = self._callers.pool(dict.fromkeys(needed_files), _union)
        holders = self._callers.pool(dict.fromkeys(on_disk, rank), _union)
        leftovers = [file for file in shards.files if file not in needed_by_any] if shards else []
        own_leftovers = [file for file in leftovers if holders.get(file, 0) == rank]
        self._require_listed(own_leftovers, "training or an adapter, unless another host has it")
        return own_leftovers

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

    def _contents(self, at_hand: Source, with_copies: bool) -> Contents:
        shards = self._shards
        names_by_file = (
            [shards.names_in[file] for file in shards.opened] if shards else [list(at_hand.tensors)]
        )
        count = max(_SAMPLED_TENSORS // max(len(shards.files) if shards else 1, 1), _LEAST_SAMPLED_IN_A_SHARD)
        sampled_names = [name for names in names_by_file for name in spread(names, count)]
        samples = {name: sample_digest(at_hand, name) for name in sampled_names}
        copies = {}
        if with_copies:
            small_names = [name for name, stored in at_hand.tensors.items() if _is_small(stored)]
            copies = {name: at_hand.read(name).clone() for name in small_names}
        return Contents(agreement.names_digest(self._all_names()), at_hand.tensors, samples, copies)


def _is_small(stored: Stored) -> bool:
    return prod(stored.shape) * stored.dtype.itemsize <= _SMALL_BYTES


def _is_any(by_sender: Mapping[str, bool]) -> bool:
    return any(by_sender.values())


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
