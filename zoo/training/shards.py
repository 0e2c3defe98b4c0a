"""Which rank holds which part of each checkpoint tensor, and the traffic between the copies of a part.

Every part has one owner. The ranks that hold copies send their gradients to the owner, and get the new
weights back. So each weight counts once in the gradient norm, has one optimizer state, and is the same on all
ranks to the bit.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor, nn

from parallel.partition import shifted
from parallel.placement import Box, Placement, Region, as_index
from zoo.definition.blueprint import Blueprint
from zoo.engine.stage import Stage
from zoo.training.directory import Directory, Holding, named_placements
from zoo.training.fsdp import folded_rows, kept_rows

_NO_OWNER = -1  # the owner of a tensor that is not trained, or with which this rank has nothing to do


@dataclass(frozen=True)
class Shard:
    """A region of a checkpoint tensor that one rank holds."""

    rank: int
    weight: str  # the weight's name in the rank's network
    box: Box  # within the rows of that weight which FSDP2 has left to the rank
    forms: tuple[Region, ...]  # the places in a checkpoint that may hold the shard, the usual one first
    trained: bool
    adds_gradient: bool  # False if the shard's gradient only repeats that of another tp rank

    @property
    def key(self) -> str:
        return self.forms[0].key


@dataclass(frozen=True, eq=False)
class Part:
    """A region that the rank `owner` updates, and the shards that hold it.

    Usually the shards are copies of the region, and the first is the owner's. If the part `is_whole`, the
    region is a whole tensor, which the owner gathers from the shards. Any other rank then lists only its own.
    """

    region: Region
    owner: int
    shards: Sequence[Shard]
    is_whole: bool = False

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


class _LocalWeight(NamedTuple):
    parameter: nn.Parameter
    placement: Placement
    keys: frozenset[str]  # of the checkpoint tensors that it is made of


class Shards:
    """This rank's weights, and their parts. Every rank makes the same calls in the same order.

    The weight and the gradient of a part are None on every rank but its owner. A tensor that is not trained
    has no parts, so no optimizer ever sees it.
    """

    def __init__(self, stage: Stage, blueprint: Blueprint) -> None:
        self._mesh = stage.mesh
        self.world = stage.mesh.world
        self.device = stage.mesh.device
        self.directory = Directory(stage, blueprint)
        self._by_name: dict[str, _LocalWeight] = {}
        for name, placement in named_placements(stage.network):
            keys = frozenset(piece.forms[0].key for piece in placement.pieces)
            self._by_name[name] = _LocalWeight(stage.network.get_parameter(name), placement, keys)
        self.weights = [weight.parameter for weight in self._by_name.values()]

    @property
    def keys(self) -> Set[str]:
        """The keys of all forms of the model's tensors, wherever they are."""
        return self.directory.keys

    def local(self, key: str | None = None) -> Iterator[tuple[Shard, Tensor]]:
        """Each shard that this rank holds, trained or not, with its weight. A `key` picks one tensor's."""
        for part in self._local_parts(key):
            for shard in part.shards:
                if shard.rank == self.world.rank:
                    yield shard, self._local_weight(shard)

    def owned(self, key: str | None = None) -> Iterator[tuple[Shard, Tensor]]:
        """Those of `local` that are the first of their copies, so that the ranks list each value once."""
        for part in self._local_parts(key):
            if part.owner == self.world.rank:
                yield part.shards[0], self._local_weight(part.shards[0])

    def parts(self, key: str, most_values: int | None = None) -> list[Part]:
        """The parts of a trained tensor that this rank holds, each owned by the first rank that holds it.

        With `most_values`, a larger part is cut up, though never within a row.
        """
        return [part for part in self._parts(key, most_values) if part.shards[0].trained]

    def whole(self, key: str, owner: int) -> Part:
        """A tensor as one part, which `owner` gathers."""
        rank = self.world.rank
        holdings: list[Holding] = []
        if rank == owner:
            holdings = self.directory.everywhere(key)
        elif key in self.directory.local:
            holdings = self.directory.beside(key)
        shards = []
        for holding, adds_gradient in zip(holdings, _which_add_gradients(holdings), strict=True):
            if holding.placement.trained:
                rows = range(len(holding.placement.piece_rows(holding.piece)))
                shards += [_shard(holding, span, adds_gradient) for span in _spans(rows, [holding])]
        shards = [shard for shard in shards if rank in (owner, shard.rank)]
        if not shards:
            return Part(Region.whole(key, ()), _NO_OWNER, shards, is_whole=True)
        shape = next(form.stored_shape for form in shards[0].forms if form.key == key)
        return Part(Region.whole(key, shape), owner, shards, is_whole=True)

    def _local_parts(self, key: str | None) -> list[Part]:
        if key is not None:
            return self._parts(key)
        keys = set().union(*(weight.keys for weight in self._by_name.values()))
        return [part for key in sorted(keys) for part in self._parts(key) if part.region.key == key]

    def _parts(self, key: str, most_values: int | None = None) -> list[Part]:
        """Any two ranks list the parts that they have in common in the same order."""
        kept_spans = []
        for holding in self.directory.local.get(key, ()):
            rows = kept_rows(holding.placement, self._mesh)
            piece_rows = holding.placement.piece_rows(holding.piece)
            overlap = range(max(rows.start, piece_rows.start), min(rows.stop, piece_rows.stop))
            if overlap:
                kept_spans.append((holding.piece.forms[0], shifted(overlap, -piece_rows.start)))
        if not kept_spans:
            return []

        copies: dict[Region, list[Holding]] = defaultdict(list)
        for holding in self.directory.beside(key):
            copies[holding.piece.forms[0]].append(holding)
        parts = {}
        for region, rows in kept_spans:
            holdings = copies[region]
            uses = list(zip(holdings, _which_add_gradients(holdings), strict=True))
            height = None if most_values is None else max(most_values // prod(region.shape[1:]), 1)
            for span in _spans(rows, holdings, height):
                shards = [_shard(holding, span, adds_gradient) for holding, adds_gradient in uses]
                parts[shards[0].forms[0]] = Part(shards[0].forms[0], shards[0].rank, shards)
        return [parts[region] for region in sorted(parts, key=_corner)]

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
        for weight in self._by_name.values():
            if weight.placement.trained and all(key in keys for key in weight.keys):
                weight.parameter.requires_grad_(requires_grad)

    def keys_without_gradients(self, known: Set[str]) -> Set[str]:
        """The `known` keys, and those of the trained weights that require no gradient on some rank."""
        local_keys: set[str] = set()
        for weight in self._by_name.values():
            if weight.placement.trained and not weight.parameter.requires_grad:
                local_keys |= weight.keys
        return known | self.world.all_reduce_objects(local_keys - known, or_)

    def _local_weight(self, shard: Shard) -> Tensor:
        weight = self._by_name[shard.weight]
        return folded_rows(weight.parameter, weight.placement)[as_index(shard.box)]

    def _local_gradient(self, shard: Shard) -> Tensor:
        weight = self._by_name[shard.weight]
        if weight.parameter.grad is None:
            return torch.zeros_like(self._local_weight(shard))
        return folded_rows(weight.parameter.grad, weight.placement)[as_index(shard.box)]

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


def _which_add_gradients(holdings: Sequence[Holding]) -> list[bool]:
    """Unless a weight is partial, the tp ranks of a stage compute the same gradient for their copies of it.

    Only the first of those counts. Copies in other stages or in other weights are separate uses.
    """
    adds_gradients = []
    seen_uses = set()
    for holding in holdings:
        use = (holding.stage, holding.weight, holding.piece.forms[0])
        adds_gradients.append(holding.placement.partial or use not in seen_uses)
        seen_uses.add(use)
    return adds_gradients


def _spans(rows: range, holdings: Sequence[Holding], height: int | None = None) -> list[range]:
    """`rows` of a region, cut wherever one of its `holdings` passes to another rank, and to at most `height`.

    Copies of a region can lie in weights of different heights, which FSDP2 divides at different rows. Every
    copy is cut at all of those rows, so that two shards are either copies or do not overlap.
    """
    cuts = {rows.start, rows.stop}
    for holding in holdings:
        shard_height = holding.placement.shard_height(len(holding.ranks))
        first_row = holding.placement.piece_rows(holding.piece).start + rows.start
        cuts.update(rows[-first_row % shard_height :: shard_height])
    if height is not None:
        cuts.update(rows[-rows.start % height :: height])
    return [range(start, stop) for start, stop in pairwise(sorted(cuts))]


def _shard(holding: Holding, span: range, adds_gradient: bool) -> Shard:
    """The rows `span` of a holding's piece, which must all be on one rank."""
    placement = holding.placement
    rows = shifted(span, placement.piece_rows(holding.piece).start)
    index, first_row = divmod(rows.start, placement.shard_height(len(holding.ranks)))
    piece = placement.piece_within(holding.piece, rows)
    assert piece is not None
    side, *other_sides = piece.target
    box = (shifted(side, first_row) if isinstance(side, range) else first_row, *other_sides)
    return Shard(holding.ranks[index], holding.weight, box, piece.forms, placement.trained, adds_gradient)


def _corner(region: Region) -> tuple[str, list[int]]:
    return region.key, [side if isinstance(side, int) else side.start for side in region.box]
