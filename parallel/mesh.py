"""A layout arranges a model's ranks and owns all rank arithmetic. A mesh is one rank's groups in it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

import torch

from parallel.communicator import Communicator

Axis = Literal["tp", "pp", "dp"]
Pipeline = Literal["1f1b", "interleaved", "zero-bubble"]
PIPELINES: tuple[Pipeline, ...] = get_args(Pipeline)


class Coordinates(NamedTuple):
    """A rank's index along each axis of a layout."""

    tp: int = 0
    pp: int = 0
    dp: int = 0


@dataclass(frozen=True)
class Layout:
    """A grid of tp x pp x dp ranks, numbered with tp fastest, then pp, then dp.

    A stage is the tp ranks that split the same layers. A replica is the pp stages that make one whole model.
    """

    tp: int = 1
    pp: int = 1
    dp: int = 1
    # The model's layers as consecutive ranges, in the order in which they run. They go to the stages in
    # turn, so range `i` belongs to stage `i % pp`. Empty until `with_layers` gives the layout a model.
    layers: tuple[range, ...] = field(default=(), repr=False)
    # The schedule of training, which decides how many ranges a stage holds.
    pipeline: Pipeline = field(default="1f1b", repr=False)

    @property
    def size(self) -> int:
        return self.replica_size * self.dp

    @property
    def replica_size(self) -> int:
        return self.tp * self.pp

    @property
    def range_count(self) -> int:
        """How many ranges of layers the stages hold between them. A lone stage has nothing to interleave."""
        if self.pipeline == "1f1b" or self.pp == 1:
            return self.pp
        return 2 * self.pp

    def range_numbers(self, stage: int) -> range:
        """The places of a stage's ranges among all ranges."""
        return range(stage, self.range_count, self.pp)

    def coordinates(self, rank: int) -> Coordinates:
        if not 0 <= rank < self.size:
            raise ValueError(f"there is no rank {rank} among the {self.size} of {self}")
        replica, rank_in_replica = divmod(rank, self.replica_size)
        stage, tp_rank = divmod(rank_in_replica, self.tp)
        return Coordinates(tp_rank, stage, replica)

    def rank_at(self, coordinates: Coordinates) -> int:
        return coordinates.dp * self.replica_size + coordinates.pp * self.tp + coordinates.tp

    def group(self, axis: Axis, rank: int) -> list[int]:
        """The ranks that differ from `rank` only along `axis`, itself included."""
        place = self.coordinates(rank)
        axis_size = getattr(self, axis)
        return [self.rank_at(place._replace(**{axis: index})) for index in range(axis_size)]

    def replica_ranks(self, rank: int) -> list[int]:
        """The ranks that make one whole model with `rank`, itself included."""
        first = self.rank_at(Coordinates(dp=self.coordinates(rank).dp))
        return list(range(first, first + self.replica_size))

    def counterpart(self, rank: int, replica: int) -> int:
        """The rank that has the same place in `replica` as `rank` has in its own."""
        return self.rank_at(self.coordinates(rank)._replace(dp=replica))

    def linked_stages(self) -> list[tuple[int, int]]:
        """The pairs of stages that send to each other: the neighbours, and the first and the last."""
        pairs = set(pairwise(range(self.pp)))
        if self.pp > 1:
            pairs.add((0, self.pp - 1))
        return sorted(pairs)

    def with_layers(self, ranges: Iterable[range]) -> "Layout":
        """This layout with a model's layers cut into `ranges`. Any of them may be empty."""
        ranges = tuple(ranges)
        if len(ranges) != self.range_count:
            raise ValueError(
                f"pp={self.pp} under {self.pipeline} has {self.range_count} layer ranges, not {len(ranges)}"
            )
        next_layer = 0
        for layers in ranges:
            if layers.start != next_layer or layers.stop < layers.start or layers.step != 1:
                raise ValueError(f"the ranges of layers must run on from layer 0, unlike {list(ranges)}")
            next_layer = layers.stop
        return replace(self, layers=ranges)

    def without_layers(self) -> "Layout":
        """The grid alone, which models of different depths can share."""
        return Layout(self.tp, self.pp, self.dp)

    def layer_ranges(self, rank: int) -> list[range]:
        """The ranges of layers that `rank` holds, in the order in which they run."""
        return self.stage_ranges(self.coordinates(rank).pp)

    def stage_ranges(self, stage: int) -> list[range]:
        return list(self.layers[stage :: self.pp])

    def stage_layers(self, stage: int) -> list[int]:
        """The numbers of all layers in a stage's ranges."""
        return [layer for layers in self.stage_ranges(stage) for layer in layers]


@dataclass(frozen=True)
class Mesh:
    """This rank's groups. `replica` is its tp x pp block, and `world` is every rank of the model."""

    tp: Communicator
    pp: Communicator
    dp: Communicator
    replica: Communicator
    world: Communicator
    device: torch.device
    hosts: tuple[int, ...]  # for each rank of the world, the first rank that is on the same host

    @property
    def layout(self) -> Layout:
        return Layout(self.tp.size, self.pp.size, self.dp.size)

    @classmethod
    def build(
        cls,
        layout: Layout,
        rank: int,
        device: torch.device,
        connect: Callable[[list[int]], Communicator],
        hosts: Iterable[int] | None = None,
    ) -> "Mesh":
        """`connect` makes the communicator of a list of ranks. Every rank calls it in the same order.

        Without `hosts`, all ranks are on one.
        """
        return cls(
            tp=connect(layout.group("tp", rank)),
            pp=connect(layout.group("pp", rank)),
            dp=connect(layout.group("dp", rank)),
            replica=connect(layout.replica_ranks(rank)),
            world=connect(list(range(layout.size))),
            device=device,
            hosts=(0,) * layout.size if hosts is None else tuple(hosts),
        )

    @classmethod
    def unconnected(cls, layout: Layout, rank: int = 0, device: torch.device | str = "meta") -> "Mesh":
        """The place of `rank` with no way to reach the others: for a lone rank, and for planning."""

        def stand_alone(members: list[int]) -> Communicator:
            return Communicator(members.index(rank), len(members))

        return cls.build(layout, rank, torch.device(device), stand_alone)
