"""One rank's place in a layout."""

from dataclasses import dataclass

import torch

from parallel.communicator import Communicator


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered with tp fastest, then pp, then dp."""

    tp: int = 1
    pp: int = 1
    dp: int = 1

    @property
    def size(self) -> int:
        return self.tp * self.pp * self.dp


@dataclass(frozen=True)
class Mesh:
    """This rank's groups. `replica` is its tp x pp block, and `world` is every rank of the model."""

    tp: Communicator
    pp: Communicator
    dp: Communicator
    replica: Communicator
    world: Communicator
    device: torch.device

    @property
    def layout(self) -> Layout:
        return Layout(self.tp.size, self.pp.size, self.dp.size)

    @classmethod
    def unconnected(cls, layout: Layout, rank: int = 0, device: torch.device | str = "meta") -> "Mesh":
        """The place of `rank` with no way to reach the others: for a lone rank, and for planning."""
        block = layout.tp * layout.pp
        return cls(
            tp=Communicator(rank % layout.tp, layout.tp),
            pp=Communicator(rank % block // layout.tp, layout.pp),
            dp=Communicator(rank // block, layout.dp),
            replica=Communicator(rank % block, block),
            world=Communicator(rank, layout.size),
            device=torch.device(device),
        )
