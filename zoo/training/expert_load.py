"""Counts how many tokens each expert is given."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parallel.mesh import Mesh
from zoo.blocks.experts.mixture import mixtures
from zoo.blocks.experts.weights import ExpertWeights
from zoo.training.totals import sum_by_key


class ExpertLoad:
    """Counts what the routers really choose.

    Their logits would not tell, since a correction bias or groups of experts can overrule the largest logits.
    """

    def __init__(self, network: nn.Module) -> None:
        self._routers: list[tuple[nn.Module, ExpertWeights]] = []
        for block in mixtures(network):
            if isinstance(block.weights, ExpertWeights):
                self._routers.append((block.router, block.weights))
        self._counts: dict[str, Tensor] = {}  # by the checkpoint key of a layer's experts

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Wrap only a forward pass, so that layers which the backward pass recomputes do not count twice."""
        with ExitStack() as hooks:
            for router, experts in self._routers:
                hooks.enter_context(router.register_forward_hook(partial(self._count, experts)))
            yield

    def total(self, mesh: Mesh) -> dict[str, Tensor]:
        """The counts of all stages and replicas, by the key of each layer's experts. Every rank must ask."""
        local_counts = {}
        if mesh.tp.rank == 0:  # the other tp ranks have counted the same choices
            local_counts = {key: counts.cpu() for key, counts in self._counts.items()}
        return mesh.world.all_reduce_objects(local_counts, sum_by_key)

    def _count(
        self, experts: ExpertWeights, router: nn.Module, inputs: Any, output: tuple[Tensor, Tensor]
    ) -> None:
        choices = output[1].flatten()
        counts = self._counts.setdefault(experts.key, choices.new_zeros(experts.count))
        counts.scatter_add_(0, choices, torch.ones_like(choices))
