"""A trainable model's part on one rank."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from parallel.launch import Rank
from parallel.placement import placed_weights
from zoo.blueprint import Blueprint
from zoo.engine.stage import Stage
from zoo.kernels.fused import FusedKernels
from zoo.network import Network
from zoo.runtime import Runtime
from zoo.settings import Settings
from zoo.training.replicas import all_rows, shard_over_replicas, unsharded
from zoo.training.shards import Shards

if TYPE_CHECKING:
    from zoo.training.optimizer import RankOptimizer


class Root(nn.Module):
    """What FSDP2 and the pipeline call: all of a micro-batch's `work` on this stage, the loss included."""

    work: Callable[[Tensor | None, int], Tensor]

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, hidden: Tensor | None, *, index: Any) -> Tensor:
        return self.work(hidden, int(index))


class TrainableRuntime(Runtime):
    """Holds float32 master weights. The copy for inference gets its memory when it is first needed."""

    shards: Shards

    def __init__(self, rank: Rank, blueprint: Blueprint, settings: Settings) -> None:
        super().__init__(rank, blueprint, settings)
        self.root = Root(blueprint.build(self.mesh, FusedKernels(), trainable=True))
        self.optimizer: RankOptimizer | None = None
        self.stale = True  # whether the copy for inference lags behind
        self.has_gradients = False
        self.passes = 0  # backward passes so far, which seed dropout

    @property
    def module(self) -> Network:
        return self.root.network

    def start(self) -> None:
        if self.mesh.dp.size > 1:
            shard_over_replicas(self.root, self.module, self.mesh)
        self.shards = Shards(self.module, self.mesh)
        super().start()

    def serving(self) -> Stage:
        if self.stale:
            for (copy, name, _), master in zip(
                placed_weights(self.stage.network), self.shards.weights, strict=True
            ):
                copy.write(name, all_rows(master, self.mesh.dp).to(copy.weight_dtype))
            if self.engine:
                self.engine.forget()
            self.stale = False
        return self.stage

    @contextmanager
    def weights(self, changing: bool = False) -> Iterator[Network]:
        self.stale |= changing
        if self.mesh.dp.size == 1:
            yield self.module
        else:
            with unsharded(self.module, self.mesh.dp, changing):
                yield self.module

    def gradient(self, key: str) -> Tensor | None:
        """On rank 0, the whole gradient that has been accumulated for a tensor, if it has one."""
        part = self.shards.whole(key, owner=0)
        frozen = self.shards.without_gradients().union(self.optimizer.frozen if self.optimizer else ())
        if not self.has_gradients or all(shard.key in frozen for shard in part.shards):
            return None
        gradient = self.shards.gradient(part)
        return None if gradient is None else gradient.cpu()

    def clear_gradients(self) -> None:
        self.has_gradients = False
        for weight in self.shards.weights:
            weight.grad = None
