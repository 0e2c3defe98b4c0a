"""One rank's part of a pipeline stage, and its link to the stages before and after it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from parallel.mesh import Mesh
from zoo.core.batch import Chunk
from zoo.definition.network import Network
from zoo.kernels.interface import Kernels


@dataclass(frozen=True)
class Stage:
    network: Network
    kernels: Kernels
    mesh: Mesh
    dtype: torch.dtype

    @property
    def is_sampling_rank(self) -> bool:
        """Whether this is the last stage's first rank, which samples for its whole replica."""
        return self.network.last and self.mesh.tp.rank == 0

    def receive(self, chunks: Sequence[Chunk], decode_rows: int = 0) -> Tensor | None:
        """The previous stage's output for `chunks` and that many decode rows, or None on the first stage."""
        if self.network.first:
            return None
        token_count = sum(len(chunk.ids) for chunk in chunks) + decode_rows
        image_rows = sum(chunk.image_rows for chunk in chunks)
        shape = self.network.inbound.shape(token_count, image_rows)
        return self.mesh.pp.receive(shape, self.dtype, self.mesh.pp.rank - 1)

    def send(self, hidden: Tensor) -> None:
        self.mesh.pp.send(hidden, self.mesh.pp.rank + 1)
