"""Self-attention, from its three parts."""

from dataclasses import dataclass

from torch import Tensor, nn

from parallel.layers import Summed, term_of
from parallel.partition import Heads
from zoo.blocks.attention.mixers import attention_spec
from zoo.blocks.attention.projections import AttentionOutput, Projections
from zoo.blocks.positions.rotary import Rotary
from zoo.blocks.scope import Scope
from zoo.core.batch import Batch


class ComposedAttention(Summed):
    """`output(mixer(*projections(x, batch), batch))`, with the mixer's heads flattened side by side."""

    def __init__(self, at: Scope, projections: nn.Module, mixer: nn.Module, output: nn.Module) -> None:
        super().__init__()
        self.tp = at.tp
        self.projections = projections
        self.attend = mixer
        self.out = output

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.out(self._mixed(x, batch))

    def term(self, x: Tensor, batch: Batch) -> Tensor:
        return term_of(self.out, self.tp, self._mixed(x, batch))

    def _mixed(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attend(*self.projections(x, batch), batch).flatten(1)


@dataclass(frozen=True)
class AttentionKeys:
    """How a checkpoint stores the projections: `qkv` is three keys, or the one key of a fused layer."""

    qkv: str | tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")
    out: str = "o_proj"
    grouped: bool = False  # the fused layer is ordered by KV head, not as all of q, of k and of v


class Attention(ComposedAttention):
    """The usual self-attention.

    `norms` act on this rank's q and k, as `[tokens, heads, size]`. `slopes` are ALiBi's, for all heads.
    """

    def __init__(
        self,
        at: Scope,
        width: int,
        heads: Heads,
        *,
        keys: AttentionKeys = AttentionKeys(),  # noqa: B008
        bias: bool = False,
        out_bias: bool | None = None,
        norms: tuple[nn.Module, nn.Module] | None = None,
        rotary: Rotary | None = None,
        slopes: tuple[float, ...] | None = None,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        causal: bool = True,
    ) -> None:
        q_norm, k_norm = norms or (None, None)
        projections = Projections(
            at,
            width,
            heads,
            keys=keys.qkv,
            bias=bias,
            grouped=keys.grouped,
            q_norm=q_norm,
            k_norm=k_norm,
            rotary=rotary,
        )
        spec = attention_spec(
            at, heads, slopes=slopes, scale=scale, window=window, soft_cap=soft_cap, causal=causal
        )
        if out_bias is None:
            out_bias = bias
        output = AttentionOutput(at / keys.out, width, heads, out_bias)
        super().__init__(at, projections, at.attend(at, spec), output)
