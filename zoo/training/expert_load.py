"""How many tokens each expert is given."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parallel.mesh import Mesh
from zoo.blocks.experts.mixture import mixtures
from zoo.blocks.experts.weights import ExpertWeights


class ExpertLoad:
    """The routers' real choices, which corrections and groups may set apart from the largest logits."""

    def __init__(self, network: nn.Module) -> None:
        self.routers = [
            (block.router, block.weights)
            for block in mixtures(network)
            if isinstance(block.weights, ExpertWeights)
        ]
        self.counts: dict[str, Tensor] = {}

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Around a forward pass alone, so that layers which are computed again do not count twice."""
        with ExitStack() as stack:
            for router, weights in self.routers:
                hook = partial(self._count, weights.key, weights.count)
                stack.enter_context(router.register_forward_hook(hook))
            yield

    def total(self, mesh: Mesh) -> dict[str, Tensor]:
        """The counts of all stages and replicas, by the key of each layer's experts. Every rank must ask."""
        own = {} if mesh.tp.rank else {key: counts.tolist() for key, counts in self.counts.items()}
        totals: dict[str, Tensor] = {}
        for counts in mesh.world.all_gather_objects(own):
            totals |= {key: torch.tensor(each) + totals.get(key, 0) for key, each in counts.items()}
        return totals

    def _count(
        self, key: str, count: int, router: nn.Module, inputs: Any, output: tuple[Tensor, Tensor]
    ) -> None:
        experts = output[1].flatten()
        counts = self.counts.setdefault(key, experts.new_zeros(count))
        counts.scatter_add_(0, experts, torch.ones_like(experts))
