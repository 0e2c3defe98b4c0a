"""Norms over the last axis."""

from torch import Tensor

from parallel.placement import Placement, Sharded
from zoo.blocks.scope import Scope


class RMSNorm(Sharded):
    """Multiplies by `offset + weight`. `per_head` marks a norm that each rank applies to its own heads."""

    weight: Tensor

    def __init__(self, at: Scope, width: int, eps: float, offset: float = 0.0, per_head: bool = False):
        super().__init__(at)
        self.kernels, self.eps, self.offset = at.kernels, eps, offset
        self.declare("weight", Placement.of(at.region("weight", width), partial=per_head))

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps, self.offset)


class LayerNorm(Sharded):
    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, at: Scope, width: int, eps: float, weight: bool = True, bias: bool = True) -> None:
        super().__init__(at)
        self.kernels, self.eps = at.kernels, eps
        self.declare("weight", Placement.of(at.region("weight", width)) if weight else None)
        self.declare("bias", Placement.of(at.region("bias", width)) if bias else None)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.layer_norm(x, self.weight, self.bias, self.eps)
