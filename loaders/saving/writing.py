"""The ranks fill a save's files together, each with its own parts. blocks.py describes their plan."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain

import torch
from torch import Tensor

from loaders.errors import listing
from loaders.saving.blocks import Block, Cell, Claim, Position, Round, plan_rounds
from loaders.saving.parts import SavedPart, index_within
from loaders.saving.scratch import Filler, ScratchFiles
from loaders.saving.shard_files import ShardFiles
from loaders.tensors.sources import Stored
from parallel.communicator import Communicator
from parallel.transport.wire import bytes_of

_MARK = b"\1"


class JointWriter:
    """Every rank of `world` makes one, and the same calls on it. A failure is a `Refusal` on all of them.

    Only rank 0 gives the scratch `files`, and the `shards` of each call.
    """

    def __init__(self, world: Communicator, files: ScratchFiles | None) -> None:
        self.world = world
        self._files = files or ScratchFiles(*world.broadcast())
        if files:
            world.broadcast((files.folder, files.token))
        self._writers = self._find_writers() if world.size > 1 else {0}

    def _find_writers(self) -> set[int]:
        """On rank 0, the ranks that can write to its files at the same time.

        Each tries that on one byte of one file. Seeing the file is not enough, since a mounted object store
        keeps only the version of the last rank to close it.
        """
        world = self.world
        with world.together():
            number = self._files.new_file(world.size) if world.rank == 0 else None
        number = world.broadcast(number)
        filler = Filler(self._files)
        with world.together(), suppress(OSError):  # no rank closes the file before all have written
            filler.write(Position(number, world.rank), memoryview(_MARK))
        with suppress(OSError):
            filler.close()
        counts = world.gather_objects(filler.written_bytes)
        writers = {rank for rank, count in enumerate(counts) if count}
        with world.together():
            if world.rank == 0:
                marks = self._files.path(number).read_bytes()
                self._files.path(number).unlink()
                if any(marks[rank : rank + 1] != _MARK for rank in writers):
                    writers.clear()
        return writers | {0}

    def write(
        self,
        parts: Sequence[SavedPart],
        shards: ShardFiles | None,
        first_names: Collection[str] = (),
        flattened: Collection[str] = (),
    ) -> None:
        """Write the tensors that the ranks' `parts` make. The shards start with `first_names`, in order."""
        world = self.world
        claims_by_rank = world.gather_objects([part.claim for part in parts])
        with world.together():
            plans = self._plan(claims_by_rank, shards, first_names, flattened) if shards else []
        for rank in range(1, len(plans)):
            world.post(plans[rank], rank)
        rounds = plans[0] if plans else world.fetch(0)

        filler = Filler(self._files)
        trader = _Trader(world, parts, filler)
        try:
            for each_round in rounds:
                trader.play(each_round)
        finally:
            with trader.noting_failure():
                filler.close()
        byte_counts = world.gather_objects(filler.written_bytes)
        with world.together():
            if trader.failure:
                raise trader.failure
        with world.together():
            if shards and sum(byte_counts) != shards.total_bytes:
                raise RuntimeError(f"the ranks wrote {sum(byte_counts)} bytes, not {shards.total_bytes}")

    def _plan(
        self,
        claims_by_rank: Sequence[Sequence[Claim]],
        shards: ShardFiles,
        first_names: Collection[str],
        flattened: Collection[str],
    ) -> list[list[Round]]:
        claimed: dict[str, Stored] = {}
        for name, stored, _ in chain.from_iterable(claims_by_rank):
            if claimed.setdefault(name, stored) != stored:
                raise ValueError(f"the ranks hold {name} both as {claimed[name]} and as {stored}")
        if unclaimed := [name for name in first_names if name not in claimed]:
            raise RuntimeError(f"no rank holds {listing(unclaimed)}")
        tensors = {name: claimed[name] for name in chain(first_names, claimed)}
        with _naming_the_folder(self._files):
            positions = shards.lay_out(tensors, flattened)
        return plan_rounds(claims_by_rank, positions, self._writers)


class _Trader:
    """Plays one rank's rounds. After a `failure` it does no more work, but still answers the other ranks.

    A writer asks for cells when it is ready for them, so that they never pile up in front of a slow disk.
    """

    def __init__(self, world: Communicator, parts: Sequence[SavedPart], filler: Filler) -> None:
        self.failure: Exception | None = None
        self._world = world
        self._parts = parts
        self._filler = filler

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            with _naming_the_folder(self._filler.files):
                yield
        except Exception as error:
            self.failure = self.failure or error

    def play(self, this_round: Round) -> None:
        world = self._world
        block = this_round.written
        cells_by_rank: dict[int, list[Cell]] = {}
        for cell in block.cells if block else ():
            cells_by_rank.setdefault(cell.rank, []).append(cell)
        senders = [rank for rank in cells_by_rank if rank != world.rank]

        for sender in senders:
            world.post(self.failure is None, sender)
        for writer, cells in this_round.sent.items():
            is_wanted = world.fetch(writer)
            world.post(self._read(cells) if is_wanted else None, writer)
        if block is None:
            return
        values_by_rank = {sender: world.fetch(sender) for sender in senders}
        values_by_rank[world.rank] = self._read(cells_by_rank.get(world.rank, []))
        if all(values is not None for values in values_by_rank.values()):
            values = {rank: iter(values) for rank, values in values_by_rank.items()}
            with self.noting_failure():
                joined = _joined(block, [next(values[cell.rank]) for cell in block.cells])
                self._filler.write(block.position, bytes_of(joined))

    def _read(self, cells: Sequence[Cell]) -> list[Tensor] | None:
        if self.failure is None:
            with self.noting_failure():
                return [self._parts[cell.number].stored_values(cell.spans) for cell in cells]
        return None


def _joined(block: Block, cell_values: Sequence[Tensor]) -> Tensor:
    if len(cell_values) == 1:
        return cell_values[0]
    joined = torch.empty([len(span) for span in block.spans], dtype=block.dtype, device="cpu")
    for cell, values in zip(block.cells, cell_values, strict=True):
        joined[index_within(cell.spans, block.spans)] = values
    return joined


@contextmanager
def _naming_the_folder(files: ScratchFiles) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(files.folder)
        raise
