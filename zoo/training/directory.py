"""Finds the ranks that hold a checkpoint tensor, without asking them.

A rank builds another's network for itself, with no memory behind the weights. It builds only those that it
needs, and all replicas are alike, so the work does not grow with their number.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from torch import nn

from loaders.formats.peft.lora import Lora
from parallel.mesh import Layout, Mesh
from parallel.placement import Piece, Placement, Sharded
from zoo.blocks.lora import Factors
from zoo.definition.blueprint import Blueprint
from zoo.definition.network import LayerRange
from zoo.engine.stage import Stage


class Holding(NamedTuple):
    """A piece of a local weight, and the ranks that divide the rows of that weight."""

    stage: int
    weight: str  # the weight's name in the network
    placement: Placement
    piece: Piece
    ranks: Sequence[int]


_HoldingsByKey = Mapping[str, Sequence[Holding]]


class _Home(NamedTuple):
    """Where a tensor is used."""

    stages: list[int]
    of_experts: bool


class Directory:
    """Lists holdings in an order that is the same on every rank: by stage, then by tp or ep rank."""

    def __init__(self, stage: Stage, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._kernels = stage.kernels
        self._layout = layout = blueprint.layout
        self._rank = rank = stage.mesh.world.rank
        self._counterparts = layout.group("pp", rank)  # by stage
        # This rank's holdings, under the key of each of their forms.
        self.local = self._holdings(named_placements(stage.network), rank)
        self._by_place = {self._place(rank): self.local}

    @property
    def keys(self) -> Set[str]:
        """The keys of all forms of all tensors."""
        return self._homes.keys()

    def beside(self, key: str) -> list[Holding]:
        """The holdings of a tensor among which are all copies of this rank's pieces of it."""
        return self._find(key, all_experts=False)

    def everywhere(self, key: str) -> list[Holding]:
        """The holdings of all pieces of a tensor. For experts, that builds the network of each ep rank."""
        return self._find(key, all_experts=True)

    def rank_in_stage(self, key: str, number: int) -> int:
        """A rank of a stage that uses the tensor `key`. Consecutive numbers go round all of them."""
        layout = self._layout
        stage = self._homes[key].stages[0]
        replica, tp_rank = divmod(number % layout.ranks_per_stage, layout.tp)
        return layout.counterpart(layout.group("tp", self._counterparts[stage])[tp_rank], replica)

    def _find(self, key: str, all_experts: bool) -> list[Holding]:
        layout = self._layout
        home = self._homes.get(key, _Home([], False))
        holdings: list[Holding] = []
        for stage in home.stages:
            counterpart = self._counterparts[stage]
            if not home.of_experts or layout.ep == 1:
                ranks = layout.group("tp", counterpart)
            else:
                ranks = layout.ep_ranks(counterpart) if all_experts else [counterpart]
            for rank in ranks:
                holdings += self._of_rank(rank).get(key, ())
        return holdings

    @cached_property
    def _homes(self) -> dict[str, _Home]:
        unsplit = replace(self._layout, tp=1, cp=1, dp=1, ep=1)
        homes: dict[str, _Home] = {}
        for stage in range(unsplit.pp):
            for _, placement in self._placements(unsplit, stage):
                for key in {form.key for piece in placement.pieces for form in piece.forms}:
                    home = homes.setdefault(key, _Home([], placement.of_experts))
                    if stage not in home.stages:
                        home.stages.append(stage)
        return homes

    def _place(self, rank: int) -> tuple[int, int, int]:
        """Ranks with the same place have the same network."""
        coordinates = self._layout.coordinates(rank)
        return coordinates.pp, coordinates.tp, self._layout.ep_rank(rank)

    def _of_rank(self, rank: int) -> _HoldingsByKey:
        place = self._place(rank)
        if place not in self._by_place:
            self._by_place[place] = self._holdings(self._placements(self._layout, rank), rank)
        return self._by_place[place]

    def _placements(self, layout: Layout, rank: int) -> Iterator[tuple[str, Placement]]:
        """The master weights that `rank` has in `layout`."""
        blueprint = self._blueprint
        mesh = Mesh.unconnected(layout, rank)
        last_number = layout.range_count - 1
        ranges = [
            LayerRange.of(
                blueprint.family, layout.layers[number], first=number == 0, last=number == last_number
            )
            for number in layout.range_numbers(mesh.pp.rank)
        ]
        network = blueprint.adapted(blueprint.build_ranges(mesh, self._kernels, ranges, trainable=True))
        return named_placements(network, blueprint.lora)

    def _holdings(self, placements: Iterator[tuple[str, Placement]], rank: int) -> _HoldingsByKey:
        stage = self._layout.coordinates(rank).pp
        copy_ranks: dict[bool, list[int]] = {}  # by `of_experts`
        holdings = defaultdict(list)
        for name, placement in placements:
            if placement.of_experts not in copy_ranks:
                copy_ranks[placement.of_experts] = placement.copy_ranks(self._layout, rank)
            for piece in placement.pieces:
                if prod(piece.forms[0].shape):
                    holding = Holding(stage, name, placement, piece, copy_ranks[placement.of_experts])
                    for form in piece.forms:
                        holdings[form.key].append(holding)
        return dict(holdings)


def named_placements(network: nn.Module, lora: Lora | None = None) -> Iterator[tuple[str, Placement]]:
    """Each weight's name and placement, as `placed_weights` orders them. A `lora` leaves out its base."""
    for prefix, module in network.named_modules():
        if isinstance(module, Sharded) and (lora is None or is_trained_with(lora, module)):
            for name, placement in module.placements.items():
                yield f"{prefix}.{name}", placement


def is_trained_with(lora: Lora, module: Sharded) -> bool:
    """Whether `module` has the LoRA's factors, or is one of its modules to save."""
    if isinstance(module, Factors):
        return True
    pieces = [piece for placement in module.placements.values() for piece in placement.pieces]
    return any(form.key in lora.copies for piece in pieces for form in piece.forms)
