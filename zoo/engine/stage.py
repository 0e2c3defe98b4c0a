"""One rank's part of a pipeline stage, and its link to the stages before and after it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from parallel.mesh import Mesh
from parallel.partition import split
from parallel.sequence import TokenShares
from zoo.core.batch import Chunk
from zoo.core.bundle import Boundary
from zoo.core.timeline import Timeline
from zoo.definition.network import LayerRange, Network
from zoo.kernels.interface import Kernels


@dataclass(frozen=True)
class Stage:
    """The stages form a ring: with several ranges each, the last stage's output goes on to the first."""

    network: Network
    kernels: Kernels
    mesh: Mesh
    dtype: torch.dtype
    timeline: Timeline = field(default_factory=Timeline)
    divides_tokens: bool = False  # whether the tp ranks use sequence parallelism

    @property
    def is_sampling_rank(self) -> bool:
        """Whether this is the last stage's first rank, which samples for its whole replica."""
        return self.network.last and self.mesh.tp.rank == 0

    @property
    def previous(self) -> int:
        return (self.mesh.pp.rank - 1) % self.mesh.pp.size

    @property
    def next(self) -> int:
        return (self.mesh.pp.rank + 1) % self.mesh.pp.size

    def receive_input(
        self, layer_range: LayerRange, chunks: Sequence[Chunk], decode_rows: int = 0
    ) -> Tensor | None:
        """The previous range's output for `chunks` and that many decode rows, or None for the first range."""
        if layer_range.first:
            return None
        return self.receive(layer_range.inbound, self.previous, chunks, decode_rows)

    def send_output(self, layer_range: LayerRange, hidden: Tensor) -> None:
        self.send(layer_range.outbound, self.next, hidden)

    def receive(
        self, boundary: Boundary, source: int, chunks: Sequence[Chunk], decode_rows: int = 0
    ) -> Tensor:
        """The values, or their gradients, that the stage `source` sends over `boundary` for these rows."""
        tp = self.mesh.tp
        token_count = sum(len(chunk.ids) for chunk in chunks) + decode_rows
        image_rows = sum(chunk.image_rows for chunk in chunks)
        row_count, width = boundary.shape(token_count, image_rows)
        if self._sends_shares(boundary) and (shares := TokenShares.of(tp, token_count)):
            row_count = shares.count
        with self.timeline.wait("receive", from_stage=source):
            if not self._is_shared_by_tp(boundary, source):
                return self.mesh.pp.receive((row_count, width), self.dtype, source)
            widths = [len(split(width, tp.size, rank)) for rank in range(tp.size)]
            columns = self.mesh.pp.receive((row_count, widths[tp.rank]), self.dtype, source)
            return tp.all_gather(columns, widths)

    def send(self, boundary: Boundary, to: int, values: Tensor) -> None:
        if self._is_shared_by_tp(boundary, to):
            columns = split(values.shape[1], self.mesh.tp.size, self.mesh.tp.rank)
            values = values[:, columns.start : columns.stop]
        self.mesh.pp.send(values, to)

    def _sends_shares(self, boundary: Boundary) -> bool:
        return self.divides_tokens and boundary.carries_shares

    def _is_shared_by_tp(self, boundary: Boundary, other_stage: int) -> bool:
        """Whether each tp rank carries only some columns, so that a value crosses between hosts just once.

        All tp ranks have the same hidden states, but each has its own entries of the bundle.
        """
        if self.mesh.tp.size == 1 or boundary.entries or self._sends_shares(boundary):
            return False
        hosts = self._hosts_by_stage[self.mesh.pp.rank]
        other_hosts = self._hosts_by_stage[other_stage]
        return len(hosts) == len(other_hosts) == 1 and hosts != other_hosts

    @cached_property
    def _hosts_by_stage(self) -> list[set[int]]:
        """The hosts that each stage of this replica is on."""
        layout = self.mesh.layout
        hosts_by_stage: list[set[int]] = [set() for _ in range(layout.pp)]
        for rank in layout.replica_ranks(self.mesh.world.rank):
            hosts_by_stage[layout.coordinates(rank).pp].add(self.mesh.hosts[rank])
        return hosts_by_stage
