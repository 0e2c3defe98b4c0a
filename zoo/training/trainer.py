"""What a rank keeps from one training call to the next."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from parallel.communicator import Refusal
from zoo.definition.family import Family
from zoo.definition.network import Network
from zoo.engine.stage import Stage
from zoo.training.optimizer import RankOptimizer
from zoo.training.replicas import shard_over_replicas
from zoo.training.shards import Shards
from zoo.training.vision_weights import keys_for_images

LOSS_SCALES = (2.0**-8, 2.0**16)  # the least and the most


class Root(nn.Module):
    """What FSDP2 and the pipeline call: all of a micro-batch's `work` on this stage, the loss included."""

    work: Callable[[Tensor | None, int], Tensor]

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, hidden: Tensor | None, *, index: Any) -> Tensor:
        return self.work(hidden, int(index))


class Trainer:
    """`stage` has the float32 master weights. Every rank makes one at once."""

    def __init__(self, stage: Stage, family: Family) -> None:
        self.stage, self.family, self.mesh, self.network = stage, family, stage.mesh, stage.network
        self.root = Root(self.network)
        if self.mesh.dp.size > 1:
            shard_over_replicas(self.root, self.network, self.mesh)
        self.shards = Shards(self.network, self.mesh)
        self.optimizer: RankOptimizer | None = None
        self.has_gradients = False
        self.has_seen_images = False  # in the calls that gave those gradients, on this rank
        self._image_keys = keys_for_images(family, self.shards.by_key)
        self.passes = 0  # backward passes so far, which seed dropout
        self.loss_scale = LOSS_SCALES[1]  # for float16: the last that did not overflow
        self.spoiled_by: str | None = None  # what may have left the gradients half changed

    def require_sound_gradients(self) -> None:
        if self.spoiled_by is not None:
            message = f"the gradients were spoiled by {self.spoiled_by}"
            raise Refusal(RuntimeError(f"{message}; optimizer.zero_grad() or a new optimizer drops them"))

    def gradient(self, key: str) -> Tensor | None:
        """On rank 0, the whole gradient that has been accumulated for a tensor, if it has one."""
        self.require_sound_gradients()
        part = self.shards.whole(key, owner=0)
        frozen = self.shards.without_gradients().union(self.optimizer.frozen if self.optimizer else ())
        if not self.has_gradients or all(shard.key in frozen for shard in part.shards):
            return None
        gradient = self.shards.gradient(part)
        return None if gradient is None else gradient.cpu()

    def idle_keys(self) -> set[str]:
        """Those that the next step leaves alone, weight decay included. Every rank must ask."""
        idle = self.shards.without_gradients()
        if self._image_keys and not any(self.mesh.world.all_gather_objects(self.has_seen_images)):
            idle |= self._image_keys
        return idle

    def clear_gradients(self) -> None:
        self.spoiled_by = "a call of zero_grad that was cut short"
        for weight in self.shards.weights:
            weight.grad = None
        self.has_gradients = self.has_seen_images = False
        self.spoiled_by = None
