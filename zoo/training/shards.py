"""Which rank holds which part of each checkpoint tensor, and the traffic between the copies of a part.

Every part has one owner. The ranks that hold copies send their gradients to the owner, and get the new
weights back. So each weight counts once in the gradient norm, has one optimizer state, and is the same on all
ranks to the bit.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from parallel.mesh import Layout, Mesh
from parallel.placement import Box, Piece, Placement, Region, as_index, placed_weights
from zoo.training.fsdp import own_rows, replica_rows, rows_per_replica

_NO_OWNER = -1  # the owner of a tensor that is not trained


@dataclass(frozen=True)
class Shard:
    """A region of a checkpoint tensor that one rank holds. Two shards are copies, or do not overlap."""

    rank: int
    weight_index: int  # among the rank's weights, in the order of `placed_weights`
    box: Box  # within the rows of that weight which FSDP2 has left to the rank
    forms: tuple[Region, ...]  # the places in a checkpoint that may hold the shard, the usual one first
    adds_gradient: bool  # False if the shard's gradient only repeats that of another tp rank

    @property
    def key(self) -> str:
        return self.forms[0].key


@dataclass(frozen=True, eq=False)
class Part:
    """A region that the rank `owner` updates, and the shards that hold it.

    Usually the shards are copies of the region, and the first is the owner's. If the part `is_whole`, the
    region is a whole tensor, which the owner gathers from the shards.
    """

    region: Region
    owner: int
    shards: Sequence[Shard]
    is_whole: bool = False

    def involves(self, rank: int) -> bool:
        return self.owner == rank or any(shard.rank == rank for shard in self.shards)

    def shard_view(self, shard: Shard, tensor: Tensor) -> Tensor:
        """The entries that belong to `shard`, in a tensor of this part's shape."""
        if not self.is_whole:
            return tensor
        form = next(form for form in shard.forms if form.key == self.region.key)
        return form.view(tensor)


class _Transfer(NamedTuple):
    """A value of the shard's shape on its way between two ranks. Only the source has `value`."""

    shard: Shard
    source: int
    destination: int
    value: Tensor | None


class Shards:
    """The shards of all ranks, and this rank's weights. Every rank makes the same calls in the same order.

    The weight and the gradient of a part are None on every rank but its owner. A tensor that is not trained
    has no shards and no owner, so no optimizer ever sees it.
    """

    def __init__(self, network: nn.Module, mesh: Mesh) -> None:
        self.world = mesh.world
        self.device = mesh.device
        self.weights: list[nn.Parameter] = []
        self._placements: list[Placement] = []
        self._keys: list[set[str]] = []  # for each weight, the checkpoint tensors that it is made of
        for module, name, placement in placed_weights(network):
            self.weights.append(module.get_parameter(name))
            self._placements.append(placement)
            self._keys.append({piece.forms[0].key for piece in placement.pieces})

        self.by_key: dict[str, list[Shard]] = defaultdict(list)
        placements_by_rank = mesh.replica.all_gather_objects(self._placements)
        for shard in _all_shards(placements_by_rank, mesh.layout):
            for form in shard.forms:
                self.by_key[form.key].append(shard)

    def parts(self, key: str) -> list[Part]:
        """A tensor as it is split: a part for each region, owned by the first rank that holds the region."""
        copies: dict[Region, list[Shard]] = defaultdict(list)
        for shard in self.by_key[key]:
            copies[shard.forms[0]].append(shard)
        return [Part(region, shards[0].rank, shards) for region, shards in copies.items()]

    def whole(self, key: str, owner: int) -> Part:
        """A tensor as one part, which `owner` gathers."""
        shards = self.by_key[key]
        if not shards:
            return Part(Region.whole(key, ()), _NO_OWNER, shards, is_whole=True)
        shape = next(form.stored_shape for form in shards[0].forms if form.key == key)
        return Part(Region.whole(key, shape), owner, shards, is_whole=True)

    def local(self) -> Iterator[tuple[Shard, Tensor]]:
        """Each shard that this rank holds, once, with its weight."""
        for key, shards in self.by_key.items():
            for shard in shards:
                if shard.rank == self.world.rank and shard.key == key:
                    yield shard, self._local_weight(shard)

    def weight(self, part: Part) -> Tensor | None:
        """A view of the owner's own weight, or for a whole part a gathered copy."""
        if part.is_whole:
            [weight] = self._gather([part], read=self._local_weight, merge=torch._foreach_copy_)
            return weight
        if part.owner == self.world.rank:
            return self._local_weight(part.shards[0])
        return None

    def gradients(self, parts: Sequence[Part]) -> list[Tensor | None]:
        """Each part's gradient, summed over its copies.

        Unless a part is whole, the sum is made in the owner's own gradient, so ask for it only once.
        """
        return self._gather(parts, read=self._local_gradient, merge=torch._foreach_add_)

    def scatter_weights(self, updates: Sequence[tuple[Part, Tensor | None]]) -> None:
        """Copy each part's new weight, which only its owner has, to the part's shards."""
        transfers = []
        for part, weight in updates:
            # The owner has updated its own shard in place, unless it worked on a gathered copy.
            stale_shards = part.shards if part.is_whole else part.shards[1:]
            for shard in stale_shards:
                value = None if weight is None else part.shard_view(shard, weight)
                transfers.append(_Transfer(shard, part.owner, shard.rank, value))
        arrived = self._all_to_all(transfers)
        if arrived:
            stale_weights = [self._local_weight(transfers[index].shard) for index in arrived]
            torch._foreach_copy_(stale_weights, list(arrived.values()))

    def set_requires_grad(self, keys: Collection[str], requires_grad: bool) -> None:
        """Set `requires_grad` of each trained weight of this rank that is made of `keys` alone."""
        for weight, weight_keys, placement in zip(self.weights, self._keys, self._placements, strict=True):
            if placement.trained and all(key in keys for key in weight_keys):
                weight.requires_grad_(requires_grad)

    def keys_without_gradients(self) -> set[str]:
        """The keys of the weights that require no gradient on some rank."""
        local_keys: set[str] = set()
        for weight, weight_keys in zip(self.weights, self._keys, strict=True):
            if not weight.requires_grad:
                local_keys |= weight_keys
        return set().union(*self.world.all_gather_objects(local_keys))

    def _local_weight(self, shard: Shard) -> Tensor:
        return own_rows(self.weights[shard.weight_index])[as_index(shard.box)]

    def _local_gradient(self, shard: Shard) -> Tensor:
        gradient = self.weights[shard.weight_index].grad
        if gradient is None:
            return torch.zeros_like(self._local_weight(shard))
        return own_rows(gradient)[as_index(shard.box)]

    def _gather(
        self, parts: Sequence[Part], read: Callable[[Shard], Tensor], merge: Callable[..., object]
    ) -> list[Tensor | None]:
        """Send what `read` gives for each shard to the part's owner, which merges it into the part's result.

        `merge` is one of torch's in-place `_foreach` functions, which take lists of targets and of values.
        """
        rank = self.world.rank
        transfers = []
        part_indices = []  # for each transfer
        for part_index, part in enumerate(parts):
            for shard in part.shards:
                if shard.adds_gradient:
                    value = read(shard) if shard.rank == rank else None
                    transfers.append(_Transfer(shard, shard.rank, part.owner, value))
                    part_indices.append(part_index)

        # A whole part's result starts as zeros. Any other part's starts as the value of its first shard.
        results: list[Tensor | None] = [None] * len(parts)
        for part_index, part in enumerate(parts):
            if part.is_whole and part.owner == rank:
                results[part_index] = torch.zeros(part.region.shape, dtype=torch.float32, device=self.device)

        # The values are merged in rounds of one kernel launch each. A launch must not write to a result
        # twice, so round n merges the nth value of every part.
        targets_by_round: dict[int, list[Tensor]] = defaultdict(list)
        values_by_round: dict[int, list[Tensor]] = defaultdict(list)
        next_round: Counter[int] = Counter()  # by the part's index
        for transfer_index, value in self._all_to_all(transfers).items():
            part_index = part_indices[transfer_index]
            result = results[part_index]
            if result is None:
                results[part_index] = value
                continue
            target = parts[part_index].shard_view(transfers[transfer_index].shard, result)
            targets_by_round[next_round[part_index]].append(target)
            values_by_round[next_round[part_index]].append(value)
            next_round[part_index] += 1
        for round_index, targets in targets_by_round.items():
            merge(targets, values_by_round[round_index])
        return results

    def _all_to_all(self, transfers: Sequence[_Transfer]) -> dict[int, Tensor]:
        """Make all `transfers` at once. Returns the values for this rank, in order, by their indices."""
        rank = self.world.rank
        arrived = {}
        outgoing: dict[int, list[Tensor]] = defaultdict(list)  # the flat values, by their destination
        incoming: dict[int, list[int]] = defaultdict(list)  # the indices of the transfers, by their source
        for index, (_, source, destination, value) in enumerate(transfers):
            if value is not None and destination == rank:
                arrived[index] = value
            elif value is not None:
                outgoing[destination].append(value.flatten())
            elif destination == rank:
                incoming[source].append(index)

        shapes: dict[int, list[tuple[int, ...]]] = {}
        for source, indices in incoming.items():
            shapes[source] = [transfers[index].shard.forms[0].shape for index in indices]
        received = self.world.all_to_all(
            outgoing={destination: _joined(values) for destination, values in outgoing.items()},
            incoming={source: sum(map(prod, shapes[source])) for source in incoming},
            dtype=torch.float32,
        )
        for source, indices in incoming.items():
            flat_values = received[source].split([prod(shape) for shape in shapes[source]])
            for index, flat_value, shape in zip(indices, flat_values, shapes[source], strict=True):
                arrived[index] = flat_value.view(shape)
        return dict(sorted(arrived.items()))


def _joined(values: list[Tensor]) -> Tensor:
    """`torch.cat` would copy a lone value too, such as a tied embedding."""
    return values[0] if len(values) == 1 else torch.cat(values)


class _TrainedPiece(NamedTuple):
    """A piece of a trained weight on a rank of the first replica, before FSDP2 has divided its rows."""

    rank: int
    weight_index: int
    placement: Placement
    piece: Piece

    @property
    def region(self) -> Region:
        return self.piece.forms[0]

    @property
    def rows(self) -> range | int:
        """The piece's place along the weight's first axis. That is one index for an expert in a stack."""
        return self.piece.target[0] if self.piece.target else range(self.placement.shape[0])


def _all_shards(placements_by_rank: Sequence[Sequence[Placement]], layout: Layout) -> Iterator[Shard]:
    """The shards of all replicas, from the placements of the ranks of one."""
    pieces = []
    for rank, placements in zip(layout.replica_ranks(0), placements_by_rank, strict=True):
        for weight_index, placement in enumerate(placements):
            if placement.trained:
                pieces += [_TrainedPiece(rank, weight_index, placement, piece) for piece in placement.pieces]
    cuts = _row_cuts(pieces, layout.replica_count)
    seen_uses = set()
    for piece in pieces:
        # Unless a weight is partial, the tp ranks of a stage compute the same gradient for their copies of a
        # region, and only the first counts. Copies in other stages or other weights are separate uses.
        use = (layout.coordinates(piece.rank).pp, piece.weight_index, piece.region)
        adds_gradient = piece.placement.partial or use not in seen_uses
        seen_uses.add(use)
        for replica, rows, forms in _divide_among_replicas(piece, cuts[piece.region], layout.replica_count):
            rank = layout.counterpart(piece.rank, replica)
            box = (rows, *piece.piece.target[1:])
            yield Shard(rank, piece.weight_index, box, forms, adds_gradient)


def _row_cuts(pieces: Sequence[_TrainedPiece], dp: int) -> dict[Region, set[int]]:
    """For each region, the rows at which it is cut into shards, its two ends included.

    Copies of a region can lie in weights of different heights, which FSDP2 divides at different rows. Every
    copy is cut at all of those rows, so that two shards are either copies or do not overlap.
    """
    cuts: dict[Region, set[int]] = defaultdict(set)
    for piece in pieces:
        rows = piece.rows
        if isinstance(rows, int):
            continue
        cuts[piece.region] |= {0, len(rows)}
        for rows_of_replica in replica_rows(piece.placement.shape[0], dp):
            if rows_of_replica.start in rows:
                cuts[piece.region].add(rows_of_replica.start - rows.start)
    return cuts


def _divide_among_replicas(
    piece: _TrainedPiece, cuts: Collection[int], dp: int
) -> Iterator[tuple[int, range | int, tuple[Region, ...]]]:
    """For each shard of a piece: its replica, its place within that replica's rows, and its forms."""
    rows = piece.rows
    replica_height = rows_per_replica(piece.placement.shape[0], dp)
    if isinstance(rows, int):
        replica, row = divmod(rows, replica_height)
        yield replica, row, piece.piece.forms
        return
    for start, stop in pairwise(sorted(cuts)):
        replica, first_row = divmod(rows.start + start, replica_height)
        forms = tuple(form.narrow(0, range(start, stop)) for form in piece.piece.forms)
        yield replica, range(first_row, first_row + stop - start), forms
