"""Several residual streams side by side in the hidden states, which are then `[tokens, count * width]`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from parallel.layers import Product
from parallel.placement import Placement
from zoo.blocks.scope import Scope
from zoo.blocks.weight import Weight
from zoo.core.batch import Batch


@dataclass(frozen=True)
class Streams:
    """`eps` keeps the gates above zero, and `iterations` of Sinkhorn's method balance the mixing."""

    count: int
    width: int
    norm_eps: float
    eps: float
    iterations: int


class IntoStreams(nn.Module):
    """Starts every stream as the result of `embedding`."""

    def __init__(self, streams: Streams, embedding: nn.Module) -> None:
        super().__init__()
        self.count, self.embedding = streams.count, embedding

    def forward(self, batch: Batch) -> Tensor:
        return self.embedding(batch).repeat(1, self.count)


class OutOfStreams(nn.Module):
    """A gated sum of the streams. Its float32 weights are `{name}_fn`, `{name}_base` and `{name}_scale`.

    They may also give the logits of further gates, whose sizes are `more`.
    """

    def __init__(self, at: Scope, name: str, streams: Streams, more: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.kernels, self.streams, self.sizes = at.kernels, streams, (streams.count, *more)
        at, outputs = at.in_float32(), sum(self.sizes)
        self.matrix = Product(
            at, Placement.of(at.region(f"{name}_fn", outputs, streams.count * streams.width))
        )
        self.bias = Weight(at, f"{name}_base", outputs)
        self.scales = Weight(at, f"{name}_scale", len(self.sizes))

    def forward(self, x: Tensor) -> Tensor:
        return self.with_logits(x)[0]

    def with_logits(self, x: Tensor) -> tuple[Tensor, ...]:
        streams = self.streams
        raw = self.matrix(self.kernels.rms_norm(self.kernels.to_float32(x), None, streams.norm_eps))
        parts = zip(self.bias().split(self.sizes), raw.split(self.sizes, 1), self.scales(), strict=True)
        gates, *more = (bias + logits * scale for bias, logits, scale in parts)
        gates = self.kernels.activate(gates, "sigmoid") + streams.eps
        return self.kernels.combine(x.unflatten(1, (streams.count, -1)), gates), *more


class HyperConnection(nn.Module):
    """What `Residual` is to one stream. The streams are mixed, and each gains a share of `block`'s result."""

    def __init__(
        self, at: Scope, name: str, streams: Streams, block: nn.Module, *, before: nn.Module
    ) -> None:
        super().__init__()
        self.kernels, self.streams = at.kernels, streams
        self.gates = OutOfStreams(at, name, streams, (streams.count, streams.count**2))
        self.before, self.block = before, block

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        streams, (single, shares, mixing) = self.streams, self.gates.with_logits(x)
        y = self.block(self.before(single), batch)
        if batch.dropout:
            y = batch.dropped(y)
        mixing = self.kernels.sinkhorn(
            mixing.unflatten(1, (streams.count, -1)), streams.eps, streams.iterations
        )
        weights = torch.cat([mixing, 2 * self.kernels.activate(shares, "sigmoid")[:, None]], 1)
        sources = torch.cat([x, y], 1).unflatten(1, (-1, streams.width))
        return torch.cat([self.kernels.combine(sources, own) for own in weights.mT.contiguous().unbind(1)], 1)
