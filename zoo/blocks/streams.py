"""Several residual streams side by side in the hidden states, which are then `[tokens, count * width]`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from parallel.layers import Product
from parallel.placement import Placement
from parallel.sequence import TokenShares
from zoo.blocks.scope import Scope
from zoo.blocks.shares import after_dropout, is_token_wise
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
        self.count = streams.count
        self.embedding = embedding

    def forward(self, batch: Batch) -> Tensor:
        return self.embedding(batch).repeat(1, self.count)


class OutOfStreams(nn.Module):
    """A gated sum of the streams. Its float32 weights are `{name}_fn`, `{name}_base` and `{name}_scale`.

    The same weights may also give the logits of further gates, whose sizes are `more`.
    """

    token_wise = True

    def __init__(self, at: Scope, name: str, streams: Streams, more: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.streams = streams
        self.sizes = (streams.count, *more)
        at = at.in_float32()
        outputs = sum(self.sizes)
        stored = at.region(f"{name}_fn", outputs, streams.count * streams.width)
        self.matrix = Product(at, Placement.of(stored))
        self.bias = Weight(at, f"{name}_base", outputs)
        self.scales = Weight(at, f"{name}_scale", len(self.sizes))

    def forward(self, x: Tensor) -> Tensor:
        return self.with_logits(x)[0]

    def with_logits(self, x: Tensor) -> tuple[Tensor, ...]:
        """The gated sum, followed by the logits of each further gate."""
        streams = self.streams
        normed = self.kernels.rms_norm(self.kernels.to_float32(x), None, streams.norm_eps)
        products = self.matrix(normed).split(self.sizes, 1)
        parts = zip(self.bias().split(self.sizes), products, self.scales(), strict=True)
        gate_logits, *further_logits = (bias + product * scale for bias, product, scale in parts)
        gates = self.kernels.activate(gate_logits, "sigmoid") + streams.eps
        gated_sum = self.kernels.combine(x.unflatten(1, (streams.count, -1)), gates)
        return gated_sum, *further_logits


class HyperConnection(nn.Module):
    """What `Residual` is to one stream. The streams are mixed, and each gains a share of `block`'s result."""

    def __init__(
        self, at: Scope, name: str, streams: Streams, block: nn.Module, *, before: nn.Module
    ) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.streams = streams
        self.gates = OutOfStreams(at, name, streams, (streams.count, streams.count**2))
        self.exact = at.exact
        self.before = before
        self.block = block

    @property
    def takes_shares(self) -> bool:
        return is_token_wise(self.before)

    def forward(self, x: Tensor, batch: Batch, shares: TokenShares | None = None) -> Tensor:
        if shares is None:
            gated_sum, *logits = self.gates.with_logits(x)
            y = self.block(self.before(gated_sum), batch)
            if batch.dropout:
                y = batch.dropped(y)
            return self._mixed(x, y, *logits)
        with shares.summing_gradients(self.gates, self.before):
            gated_sum, *logits = self.gates.with_logits(x)
            y = shares.run(self.block, self.before(gated_sum), batch, exact=self.exact)
        return self._mixed(x, after_dropout(y, batch, shares), *logits)

    def _mixed(self, x: Tensor, y: Tensor, share_logits: Tensor, mixing_logits: Tensor) -> Tensor:
        streams = self.streams
        mixing_logits = mixing_logits.unflatten(1, (streams.count, -1))
        mixing = self.kernels.sinkhorn(mixing_logits, streams.eps, streams.iterations)
        shares = 2 * self.kernels.activate(share_logits, "sigmoid")[:, None]
        # Each new stream is a weighted sum of the old streams and the block's result.
        weights = torch.cat([mixing, shares], 1)
        sources = torch.cat([x, y], 1).unflatten(1, (-1, streams.width))
        weights_by_stream = weights.mT.contiguous().unbind(1)
        return torch.cat([self.kernels.combine(sources, stream) for stream in weights_by_stream], 1)
