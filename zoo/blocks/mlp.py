"""Feed-forward blocks."""

from collections.abc import Sequence

from torch import Tensor, nn

from parallel.collectives import reduce_from_tp
from parallel.layers import ColumnLinear, RowLinear, StackedGateUp, Summed, term_of
from zoo.blocks.scope import Scope
from zoo.blocks.tiling import is_tiled, tiled_term
from zoo.core.batch import Batch
from zoo.kernels.activations import activation_name
from zoo.kernels.routing import Gate


class Activation(nn.Module):
    def __init__(self, at: Scope, name: str) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.name = activation_name(name)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.activate(x, self.name)


class _FeedForward(Summed):
    """`down(inner(x))`, over a tile of a long batch's tokens at a time."""

    down: RowLinear

    def _inner(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        if is_tiled(x, batch):
            return reduce_from_tp(tiled_term(self._term, self, x, self.tp), self.tp)
        return self.down(self._inner(x))

    def term(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        return tiled_term(self._term, self, x, self.tp) if is_tiled(x, batch) else self._term(x)

    def _term(self, x: Tensor) -> Tensor:
        return term_of(self.down, self.tp, self._inner(x))


class MLP(_FeedForward):
    """`down(activation(up(x)))`, where `up` and `down` are the keys of the two layers."""

    def __init__(
        self, at: Scope, width: int, inner: int, activation: str, *, up: str, down: str, bias: bool = True
    ) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.tp = at.tp
        self.activation = activation_name(activation)
        self.up = ColumnLinear(at / up, width, inner, bias)
        self.down = RowLinear(at / down, inner, width, bias)

    def _inner(self, x: Tensor) -> Tensor:
        return self.kernels.activate(self.up(x), self.activation)


class GatedMLP(_FeedForward):
    """`down(activation(gate(x)) * up(x))`.

    `gate_up` is the keys of the first two layers, or the one key under which they lie end to end.
    """

    def __init__(
        self,
        at: Scope,
        width: int,
        inner: int,
        activation: str | Gate,
        *,
        gate_up: str | Sequence[str] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.tp = at.tp
        self.gate = Gate.of(activation)
        self.activation = self.gate.activation
        if self.gate.interleaved:
            raise ValueError(f"{at.key} has interleaved gates, which only stacks of experts can hold")
        self.gate_up = StackedGateUp(at, gate_up, width, inner, bias)
        self.down = RowLinear(at / down, inner, width, bias)

    def _inner(self, x: Tensor) -> Tensor:
        return self.kernels.gated_by(self.gate_up(x), self.gate)
