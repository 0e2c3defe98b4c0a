"""Which rank holds which part of each checkpoint tensor, and the traffic between copies.

Every part has one owner. Its copies send their gradients there and get the new weights back, so each weight
counts once in the norm, has one optimizer state, and is the same on all ranks to the bit.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from parallel.mesh import Mesh
from parallel.partition import shifted
from parallel.placement import Box, Piece, Placement, Region, as_index, placed_weights
from zoo.training.replicas import own_rows, replica_rows

_NOBODY = -1  # the owner of a tensor that is not trained


@dataclass(frozen=True)
class Shard:
    """The `box` of one rank's rows of its weight number `weight`. Shards are copies or do not overlap."""

    rank: int
    weight: int
    box: Box
    forms: tuple[Region, ...]
    adds: bool  # False if its gradient only repeats that of another tp rank

    @property
    def key(self) -> str:
        return self.forms[0].key


@dataclass(frozen=True, eq=False)
class Part:
    """A region that the rank `owner` updates: its own first shard, or a `whole` tensor joined from shards."""

    region: Region
    owner: int
    shards: Sequence[Shard]
    whole: bool = False

    def place(self, shard: Shard, tensor: Tensor) -> Tensor:
        """Where a shard lies in a tensor of this part's shape."""
        if not self.whole:
            return tensor
        return next(form for form in shard.forms if form.key == self.region.key).view(tensor)


class _Move(NamedTuple):
    """A value of the shard's shape goes from the rank `source`, which alone has it, to the rank `to`."""

    shard: Shard
    source: int
    to: int
    value: Tensor | None


class Shards:
    """Every rank makes the same calls in the same order. Results are None except on a part's owner.

    A tensor that is not trained has no shards and no owner, so no optimizer is ever shown it.
    """

    def __init__(self, network: nn.Module, mesh: Mesh) -> None:
        self.world, self.device = mesh.world, mesh.device
        placed = list(placed_weights(network))
        self.weights = [module.get_parameter(name) for module, name, _ in placed]
        self.by_key: dict[str, list[Shard]] = defaultdict(list)
        for shard in _cut(mesh.replica.all_gather_objects([placement for _, _, placement in placed]), mesh):
            for form in shard.forms:
                self.by_key[form.key].append(shard)
        self.keys = [{piece.forms[0].key for piece in placement.pieces} for _, _, placement in placed]
        self.trained = [placement.trained for _, _, placement in placed]

    def parts(self, key: str) -> list[Part]:
        """A tensor as it is split."""
        copies: dict[Region, list[Shard]] = defaultdict(list)
        for shard in self.by_key[key]:
            copies[shard.forms[0]].append(shard)
        return [Part(region, shards[0].rank, shards) for region, shards in copies.items()]

    def whole(self, key: str, owner: int) -> Part:
        shards = self.by_key[key]
        if not shards:
            return Part(Region.whole(key, ()), _NOBODY, shards, whole=True)
        shape = next(form.stored_shape for form in shards[0].forms if form.key == key)
        return Part(Region.whole(key, shape), owner, shards, whole=True)

    def weight(self, part: Part) -> Tensor | None:
        """The owner's own memory, unless the part is whole."""
        if part.whole:
            return self._join([part], self._weight, torch._foreach_copy_)[0]
        return self._weight(part.shards[0]) if part.owner == self.world.rank else None

    def local(self) -> Iterator[tuple[Shard, Tensor]]:
        """Each shard that this rank holds, with its weight."""
        for key, shards in self.by_key.items():
            for shard in shards:
                if shard.rank == self.world.rank and shard.key == key:
                    yield shard, self._weight(shard)

    def gradient(self, part: Part) -> Tensor | None:
        return self.gradients([part])[0]

    def gradients(self, parts: Sequence[Part]) -> list[Tensor | None]:
        """The sums over the copies. Unless a part is whole, its sum is made in place, and so only once."""
        return self._join(parts, self._gradient, torch._foreach_add_)

    def spread(self, updated: Sequence[tuple[Part, Tensor | None]]) -> None:
        """Give each part's new weight, which its owner has, to the copies."""
        moves = [
            _Move(shard, part.owner, shard.rank, None if weight is None else part.place(shard, weight))
            for part, weight in updated
            for shard in (part.shards if part.whole else part.shards[1:])
        ]
        if arrived := self._move(moves):
            torch._foreach_copy_(
                [self._weight(moves[index].shard) for index in arrived], list(arrived.values())
            )

    def require_gradients(self, keys: Collection[str], required: bool) -> None:
        """Switch each local weight that is made of `keys` alone."""
        for weight, own, trained in zip(self.weights, self.keys, self.trained, strict=True):
            if trained and all(key in keys for key in own):
                weight.requires_grad_(required)

    def without_gradients(self) -> set[str]:
        """The keys of the weights that any rank has switched off."""
        pairs = zip(self.weights, self.keys, strict=True)
        own = {key for weight, keys in pairs if not weight.requires_grad for key in keys}
        return set().union(*self.world.all_gather_objects(own))

    def _weight(self, shard: Shard) -> Tensor:
        return own_rows(self.weights[shard.weight])[as_index(shard.box)]

    def _gradient(self, shard: Shard) -> Tensor:
        if (gradient := self.weights[shard.weight].grad) is None:
            return torch.zeros_like(self._weight(shard))
        return own_rows(gradient)[as_index(shard.box)]

    def _join(
        self, parts: Sequence[Part], read: Callable[[Shard], Tensor], merge: Callable[..., object]
    ) -> list[Tensor | None]:
        rank = self.world.rank
        terms = [(index, shard) for index, part in enumerate(parts) for shard in part.shards if shard.adds]
        moves = [
            _Move(shard, shard.rank, parts[index].owner, read(shard) if shard.rank == rank else None)
            for index, shard in terms
        ]
        joined = [
            torch.zeros(part.region.shape, dtype=torch.float32, device=self.device)
            if part.whole and part.owner == rank
            else None
            for part in parts
        ]
        # One launch for each round, in which no part comes twice.
        rounds: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        merged: Counter[int] = Counter()
        for number, value in self._move(moves).items():
            index, shard = terms[number]
            if (total := joined[index]) is None:
                joined[index] = value
            else:
                rounds[merged[index]].append((parts[index].place(shard, total), value))
                merged[index] += 1
        for pairs in rounds.values():
            merge([total for total, _ in pairs], [value for _, value in pairs])
        return joined

    def _move(self, moves: Sequence[_Move]) -> dict[int, Tensor]:
        """The values that end on this rank, in order, by their moves' indices. One trade carries all."""
        rank, arrived = self.world.rank, {}
        outgoing: dict[int, list[Tensor]] = defaultdict(list)
        incoming: dict[int, dict[int, tuple[int, ...]]] = defaultdict(dict)
        for index, (shard, source, to, value) in enumerate(moves):
            if value is not None and to == rank:
                arrived[index] = value
            elif value is not None:
                outgoing[to].append(value.flatten())
            elif to == rank:
                incoming[source][index] = shard.forms[0].shape
        sizes = {source: [prod(shape) for shape in shapes.values()] for source, shapes in incoming.items()}
        received = self.world.all_to_all(
            {to: torch.cat(values) for to, values in outgoing.items()},
            {source: sum(each) for source, each in sizes.items()},
            torch.float32,
        )
        for source, shapes in incoming.items():
            for (index, shape), value in zip(
                shapes.items(), received[source].split(sizes[source]), strict=True
            ):
                arrived[index] = value.view(shape)
        return dict(sorted(arrived.items()))


def _cut(placements: Sequence[Sequence[Placement]], mesh: Mesh) -> Iterator[Shard]:
    """All ranks' shards, from the placements of each rank of a replica."""
    pieces = [
        (rank, index, placement, piece)
        for rank, own in enumerate(placements)
        for index, placement in enumerate(own)
        for piece in placement.pieces
        if placement.trained
    ]
    # Copies within weights of different heights are divided among the replicas at different rows.
    cuts: dict[Region, set[int]] = defaultdict(set)
    for _, _, placement, piece in pieces:
        if isinstance(rows := _rows(placement, piece), range):
            starts = (held.start for held in replica_rows(placement.shape[0], mesh.dp.size))
            cuts[piece.forms[0]] |= {0, len(rows), *(start - rows.start for start in starts if start in rows)}
    seen = set()
    for rank, index, placement, piece in pieces:
        use = (mesh.layout.coordinates(rank).pp, index, piece.forms[0])
        adds = placement.partial or use not in seen
        seen.add(use)
        rows, size = _rows(placement, piece), len(replica_rows(placement.shape[0], mesh.dp.size)[0])
        if isinstance(rows, int):
            replica, row = divmod(rows, size)
            yield Shard(replica * len(placements) + rank, index, (row, *piece.target[1:]), piece.forms, adds)
            continue
        for start, stop in pairwise(sorted(cuts[piece.forms[0]])):
            replica, row = divmod(rows.start + start, size)
            box = (shifted(range(stop - start), row), *piece.target[1:])
            forms = tuple(form.narrow(0, range(start, stop)) for form in piece.forms)
            yield Shard(replica * len(placements) + rank, index, box, forms, adds)


def _rows(placement: Placement, piece: Piece) -> range | int:
    return piece.target[0] if piece.target else range(placement.shape[0])
