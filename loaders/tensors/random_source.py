"""Random weights, for a model that is built without a checkpoint."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from loaders.tensors.sources import (
    Source,
    Stored,
)
from parallel.placement import Index


class RandomSource(Source):
    """Random weights. Each tensor is seeded by its name, so that every layout sees the same values.

    The tensors in `index_bounds` are tables of indices, which stay below their bound.
    """

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], seed: int, index_bounds: Mapping[str, int] | None = None
    ) -> None:
        self.seed = seed
        self.index_bounds = index_bounds or {}
        self.tensors = {}
        for name, shape in shapes.items():
            dtype = torch.int64 if name in self.index_bounds else torch.float32
            self.tensors[name] = Stored(shape, dtype)

    def read(self, name: str, index: Index = ()) -> Tensor:
        digest = hashlib.sha256(f"{self.seed}/{name}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        shape = self.tensors[name].shape
        if name in self.index_bounds:
            return torch.randint(self.index_bounds[name], shape, generator=generator, device="cpu")[index]
        is_norm_weight = len(shape) == 1 and not name.endswith("bias")
        mean = 1.0 if is_norm_weight else 0.0
        std = shape[-1] ** -0.5 if len(shape) > 1 else 0.02
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.normal_(mean, std, generator=generator)[index]
