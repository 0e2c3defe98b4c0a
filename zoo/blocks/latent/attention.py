"""Multi-head latent attention, from its parts."""

from zoo.blocks.attention.composed import ComposedAttention
from zoo.blocks.attention.projections import AttentionOutput
from zoo.blocks.latent.indexer import Indexer, SharedChoice
from zoo.blocks.latent.mixer import LatentMixer
from zoo.blocks.latent.projections import LatentProjections, LatentSizes
from zoo.blocks.positions.rotary import Rotary
from zoo.blocks.scope import Scope


class LatentAttention(ComposedAttention):
    """Caches `rank + rotary` values for a token. With an `indexer`, a query attends to its choice alone."""

    def __init__(
        self,
        at: Scope,
        width: int,
        sizes: LatentSizes,
        rotary: Rotary,
        *,
        scale: float | None = None,
        eps: float = 1e-6,
        bias: bool = False,
        indexer: Indexer | SharedChoice | None = None,
    ) -> None:
        if scale is None:
            scale = (sizes.plain + sizes.rotary) ** -0.5
        super().__init__(
            at,
            LatentProjections(at, width, sizes, rotary, eps=eps, bias=bias, indexer=indexer),
            LatentMixer(at, sizes, scale, None if indexer is None else indexer.budget),
            AttentionOutput(at / "o_proj", width, sizes.of(sizes.value), bias),
        )
