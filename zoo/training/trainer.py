"""What a rank keeps from one training call to the next: gradients, the optimizer and a few counts."""

from collections.abc import Callable

from torch import Tensor, nn

from parallel.communicator import Refusal
from parallel.mesh import Pipeline
from zoo.definition.family import Family
from zoo.definition.network import Network
from zoo.engine.stage import Stage
from zoo.training.fsdp import shard_over_replicas
from zoo.training.optimizer import RankOptimizer
from zoo.training.shards import Shards
from zoo.training.vision_weights import vision_keys

MIN_LOSS_SCALE = 2.0**-8
MAX_LOSS_SCALE = 2.0**16


class RootModule(nn.Module):
    """The module that FSDP2 wraps.

    Its forward pass is all of one range's work on the micro-batch `index`, the loss included. Each pass over
    the micro-batches sets `run_microbatch` for as long as it lasts. Without an `index`, it does no work.
    """

    run_microbatch: Callable[[Tensor | None, int, int], Tensor]

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, hidden: Tensor | None, *, index: int | None = None, range_number: int = 0) -> Tensor:
        if index is None:
            assert hidden is not None
            return hidden.clone()
        return self.run_microbatch(hidden, index, range_number)


class Trainer:
    """The training state of a `stage` with float32 master weights. All ranks must make theirs together."""

    def __init__(self, stage: Stage, family: Family, pipeline: Pipeline) -> None:
        self.stage = stage
        self.pipeline = pipeline
        self.family = family
        self.mesh = stage.mesh
        self.network = stage.network
        self.root = RootModule(self.network)
        if self.mesh.copies.size > 1:
            shard_over_replicas(self.root, self.network, self.mesh)
        self.shards = Shards(self.network, self.mesh)
        self.optimizer: RankOptimizer | None = None
        self.passes = 0  # the backward passes so far, which go into the seed of dropout
        self.loss_scale = MAX_LOSS_SCALE  # for float16: the last scale that did not overflow
        self.has_gradients = False
        self.has_seen_images = False  # whether this rank had an image in the calls that gave the gradients
        self.spoiled_by: str | None = None  # describes a call that may have left the gradients half changed
        self._vision_keys = vision_keys(family, self.shards.by_key)

    def require_sound_gradients(self) -> None:
        if self.spoiled_by is not None:
            message = f"the gradients were spoiled by {self.spoiled_by}"
            raise Refusal(RuntimeError(f"{message}; optimizer.zero_grad() or a new optimizer drops them"))

    def gradient(self, key: str) -> Tensor | None:
        """On rank 0, the whole accumulated gradient of a tensor, if it has one. Every rank must ask."""
        self.require_sound_gradients()
        part = self.shards.whole(key, owner=0)
        frozen_keys = self.shards.keys_without_gradients()
        if self.optimizer is not None:
            frozen_keys |= self.optimizer.frozen
        is_frozen = all(shard.key in frozen_keys for shard in part.shards)
        if is_frozen or not self.has_gradients:
            return None
        [gradient] = self.shards.gradients([part])
        return None if gradient is None else gradient.cpu()

    def idle_keys(self) -> set[str]:
        """The tensors that the next step must not change, even by weight decay. Every rank must ask."""
        idle_keys = self.shards.keys_without_gradients()
        if self._vision_keys:
            images_by_rank = self.mesh.world.all_gather_objects(self.has_seen_images)
            if not any(images_by_rank):
                idle_keys |= self._vision_keys
        return idle_keys

    def clear_gradients(self) -> None:
        self.spoiled_by = "a call of zero_grad that was cut short"
        for weight in self.shards.weights:
            weight.grad = None
        self.has_gradients = False
        self.has_seen_images = False
        self.spoiled_by = None
