"""Where latents are kept."""

from torch import Tensor

from zoo.blocks.scope import Scope
from zoo.core.batch import Batch
from zoo.core.state import Paged, Stateful
from zoo.kernels.latent import Latents


class LatentCache(Stateful):
    """An entry of `width` values for every `ratio` tokens, of which a query sees all or the last `window`.

    Every tp rank holds all the entries.
    """

    def __init__(self, at: Scope, width: int, *, ratio: int = 1, window: int | None = None) -> None:
        window_tokens = window and window * ratio
        super().__init__(at.layer, Paged(1, width, window_tokens, parts=1, ratio=ratio))
        self.kernels = at.kernels
        self.width = width
        self.ratio = ratio
        self.window = window
        self.rows: Tensor | None = None

    def bind(self, *memory: Tensor) -> None:
        self.rows = memory[0].view(-1, self.width) if memory else None

    def forward(self, x: Tensor, batch: Batch, ends: Tensor | None = None) -> Latents:
        """All entries of the batch's sequences, once the new ones in `x` are added.

        `x` has a row for each token, or for each of the tokens `ends`. A row is dropped unless an entry is
        complete at its token.
        """
        sequences = batch.sequences
        index = batch.cache
        assert sequences is not None
        if sequences.reach is not None:
            raise ValueError("latent attention is causal, but a prompt has tokens that see later ones")
        if index is None or self.rows is None:
            if ends is not None:
                rows = x.new_zeros(len(batch.ids) // self.ratio + 1, self.width)
                x = rows.index_copy(0, ends // self.ratio, x)
            return Latents(x.contiguous(), sequences, None, self.ratio, self.window)
        self.claim(batch.memo)
        places = index.places[self.group]
        if ends is not None:
            is_incomplete = (batch.positions[ends] + 1) % self.ratio != 0
            places = places[ends].masked_fill(is_incomplete, -1)
        self.kernels.latent.write(x, self.rows, places, self.ratio)
        return Latents(self.rows, sequences, index.tables[self.group], self.ratio, self.window)
