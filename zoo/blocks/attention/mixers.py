"""What mixes tokens: the host's attention, and wrappers around it."""

from torch import Tensor, nn

from parallel.partition import Heads
from parallel.placement import Placement, Sharded
from zoo.blocks.scope import Scope
from zoo.core.batch import Batch
from zoo.kernels.attention import AttentionSpec


def attention_spec(
    at: Scope,
    heads: Heads,
    *,
    slopes: tuple[float, ...] | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    causal: bool = True,
) -> AttentionSpec:
    """What `at.attend` takes for this rank's part of `heads`. `slopes` are ALiBi's, for all heads."""
    query, kv = heads.shard(at.tp.size, at.tp.rank)
    if scale is None:
        scale = heads.size**-0.5
    if slopes:
        slopes = slopes[query.start : query.stop]
    return AttentionSpec(len(query), len(kv), heads.size, scale, window, soft_cap, causal, slopes)


class Sinks(Sharded):
    """A mixer that adds a learned logit for each head, stored under `key`, to the softmax.

    That logit takes its share of the attention, but contributes nothing to the result.
    """

    host_need = "attention's log-sum-exp"
    weight: Tensor

    def __init__(self, at: Scope, heads: Heads, mixer: nn.Module, key: str = "sinks") -> None:
        super().__init__(at)
        self.kernels = at.kernels
        self.mixer = mixer
        query, _ = heads.shard(at.tp.size, at.tp.rank)
        self.declare("weight", Placement.of(at.region(key, heads.query).narrow(0, query)))

    def forward(self, q: Tensor, k: Tensor | None, v: Tensor | None, batch: Batch) -> Tensor:
        out, lse = self.mixer(q, k, v, batch, lse=True)
        return self.kernels.apply_sinks(out, lse, self.used("weight"))
