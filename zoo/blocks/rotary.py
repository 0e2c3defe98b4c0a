"""Rotary positions."""

import torch
from torch import Tensor

from zoo.config import Config
from zoo.engine.batch import Batch
from zoo.kernels.reference import Kernels


class Rotary:
    """Layers that share one of these share its angles, which are computed once a batch."""

    # Past this length the angles depend on the sequence's length, so its pages cannot be shared.
    stable_length: int | None = None
    # Whether a sequence that grows past `stable_length` has its earlier keys computed again.
    recomputes: bool = False

    def __init__(self, config: Config, head_size: int, interleaved: bool = False) -> None:
        parameters = config.section("rope_parameters")
        if (kind := parameters.text("rope_type", "default")) != "default":
            raise ValueError(f"the rotary kind {kind!r} is not supported")
        self.interleaved = interleaved
        self.frequencies = parameters.number("rope_theta") ** -(torch.arange(0, head_size, 2) / head_size)

    def angles(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.frequencies = self.frequencies.to(batch.positions.device)
        angles = batch.positions[:, None] * self.frequencies
        return angles.cos(), angles.sin()

    def __call__(self, q: Tensor, k: Tensor, batch: Batch, kernels: Kernels) -> tuple[Tensor, Tensor]:
        if self not in batch.memo:
            batch.memo[self] = self.angles(batch)
        cos, sin = batch.memo[self]
        return kernels.rotate(q, cos, sin, self.interleaved), kernels.rotate(k, cos, sin, self.interleaved)
