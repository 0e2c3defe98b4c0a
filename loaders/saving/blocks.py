"""Plans which rank writes which bytes of a save.

A rank's part of a tensor may be some of its columns, which lie scattered in a file. So each tensor is cut
into *blocks*, which are runs of bytes with one writer each. A block is made of *cells*, and each cell comes
from one rank. The cells tile the tensor, however the parts overlap, so every byte is written once.

The ranks work in rounds. In each, a rank first sends its cells of other ranks' blocks, and then writes at
most one block. No rank waits for anything of a later round, so they cannot wait for each other in a circle.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch

from loaders.tensors.sources import Stored

BLOCK_BYTES = 2**23
Spans = tuple[range, ...]  # a box in a stored tensor, with a range for every axis


class Claim(NamedTuple):
    """A rank's word that it holds the part `spans` of the tensor `name`."""

    name: str
    stored: Stored
    spans: Spans


class Cell(NamedTuple):
    """The entries `spans` of a tensor, which lie within the claim `number` of `rank`."""

    rank: int
    number: int
    spans: Spans


class Position(NamedTuple):
    file_number: int
    offset: int


class Block(NamedTuple):
    position: Position
    dtype: torch.dtype
    spans: Spans
    cells: list[Cell]


@dataclass
class Round:
    """What one rank does in one round."""

    sent: dict[int, list[Cell]] = field(default_factory=dict)  # by the rank that writes them
    written: Block | None = None


def plan_rounds(
    claims_by_rank: Sequence[Sequence[Claim]], positions: Mapping[str, Position], writers: Collection[int]
) -> list[list[Round]]:
    """Each rank's rounds. Only the `writers` reach the files, and rank 0 is one of them."""
    holders: dict[str, list[Cell]] = defaultdict(list)
    tensors = {}
    # Of several copies the first is taken, so the ranks that need not send theirs come first.
    for rank in sorted(range(len(claims_by_rank)), key=lambda rank: rank not in writers):
        for number, claim in enumerate(claims_by_rank[rank]):
            holders[claim.name].append(Cell(rank, number, claim.spans))
            tensors[claim.name] = claim.stored

    schedule = _Schedule(len(claims_by_rank), writers)
    for name, position in positions.items():
        for block in _Tensor(name, tensors[name], position).blocks(holders[name]):
            schedule.add(block)
    return [list(rounds.values()) for rounds in schedule.rounds_by_rank]


class _Schedule:
    """Puts each block in the earliest round that keeps every rank's blocks in their order."""

    def __init__(self, rank_count: int, writers: Collection[int]) -> None:
        self.rounds_by_rank: list[dict[int, Round]] = [defaultdict(Round) for _ in range(rank_count)]
        self._writers = writers
        self._latest_round = [0] * rank_count  # in which each rank has any work
        self._next_free_round = [0] * rank_count  # in which each rank has no block to write

    def add(self, block: Block) -> None:
        holders = sorted({cell.rank for cell in block.cells})
        candidates = [rank for rank in holders if rank in self._writers]
        writer = min(candidates, key=self._next_free_round.__getitem__, default=0)
        involved = [writer, *holders]
        number = max(self._next_free_round[writer], *(self._latest_round[rank] for rank in involved))
        for rank in involved:
            self._latest_round[rank] = number
        self._next_free_round[writer] = number + 1

        self.rounds_by_rank[writer][number].written = block
        for cell in block.cells:
            if cell.rank != writer:
                self.rounds_by_rank[cell.rank][number].sent.setdefault(writer, []).append(cell)


@dataclass(frozen=True)
class _Tensor:
    """Its methods cut it axis by axis. `leading` are the spans of the axes that have been cut already."""

    name: str
    stored: Stored
    position: Position

    def blocks(self, holders: Sequence[Cell], leading: Spans = ()) -> Iterator[Block]:
        shape = self.stored.shape
        if 0 in shape:
            return
        if not shape:
            yield self._block(holders, leading)
            return
        inner_shape = shape[len(leading) + 1 :]
        row_count = max(BLOCK_BYTES // (prod(inner_shape) * self.stored.dtype.itemsize), 1)
        for slab, slab_holders in self._slabs(holders, axis=len(leading)):
            for start in slab[::row_count]:
                rows = range(start, min(start + row_count, slab.stop))
                # The bytes of one row, such as one expert of a stack, stay in runs when that is cut too.
                if len(rows) == 1 and inner_shape:
                    yield from self.blocks(slab_holders, (*leading, rows))
                else:
                    yield self._block(slab_holders, (*leading, rows))

    def _block(self, holders: Sequence[Cell], leading: Spans) -> Block:
        shape = self.stored.shape
        spans = (*leading, *map(range, shape[len(leading) :]))
        first_entry = sum(span.start * prod(shape[axis + 1 :]) for axis, span in enumerate(spans))
        offset = self.position.offset + first_entry * self.stored.dtype.itemsize
        cells = list(self._cells(holders, leading))
        return Block(self.position._replace(offset=offset), self.stored.dtype, spans, cells)

    def _cells(self, holders: Sequence[Cell], leading: Spans) -> Iterator[Cell]:
        if not holders:
            raise RuntimeError(f"no rank holds the part {list(leading)} of {self.name}")
        if len(leading) == len(self.stored.shape):
            yield holders[0]._replace(spans=leading)
            return
        for slab, slab_holders in self._slabs(holders, axis=len(leading)):
            yield from self._cells(slab_holders, (*leading, slab))

    def _slabs(self, holders: Sequence[Cell], axis: int) -> Iterator[tuple[range, list[Cell]]]:
        """The axis cut wherever a holder's part starts or stops, with the holders of each piece."""
        ends = {0, self.stored.shape[axis]}
        for holder in holders:
            ends |= {holder.spans[axis].start, holder.spans[axis].stop}
        cuts = sorted(ends)
        holders_by_slab: list[list[Cell]] = [[] for _ in cuts[1:]]
        for holder in holders:
            span = holder.spans[axis]
            for index in range(bisect_left(cuts, span.start), bisect_left(cuts, span.stop)):
                holders_by_slab[index].append(holder)
        return zip((range(*pair) for pair in pairwise(cuts)), holders_by_slab, strict=True)
