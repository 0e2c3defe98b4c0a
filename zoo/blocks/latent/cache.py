"""Where latents are kept."""

import numpy as np
from torch import Tensor

from parallel.rows import gather_rows
from zoo.blocks.scope import Scope
from zoo.core.batch import Batch, upload
from zoo.core.context import Context
from zoo.core.lookback import Lookback
from zoo.core.state import Paged, Stateful
from zoo.kernels.autograd.operation import remade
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
        require_causal(batch)
        if batch.context is not None:
            return self._across_ranks(x, batch, ends)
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

    def _across_ranks(self, x: Tensor, batch: Batch, ends: Tensor | None) -> Latents:
        """The entries that this cp rank's spans see. The backward pass gathers whole documents' again."""
        context = batch.context
        assert context is not None and batch.sequences is not None
        if ends is None and self.window:
            lookback = Lookback.of(batch, self.window - 1)
            rows = lookback.extend(x)
            origins = lookback.origins
        else:
            gather = context.gather if ends is None else _EntryRows.of(batch, self.ratio).gather
            (rows,) = remade(lambda share: [gather(share)], x)
            document_starts = [context.starts[span.document] for span in context.spans]
            origins = upload(np.array(document_starts, np.int32), context.device)
        longest = max(context.lengths)
        return Latents(rows, batch.sequences, None, self.ratio, self.window, origins, longest)


def require_causal(batch: Batch) -> None:
    sequences = (batch.whole or batch).sequences
    if sequences is not None and sequences.reach is not None:
        raise ValueError("latent attention is causal, but a prompt has tokens that see later ones")


class _EntryRows:
    """Where the entries of the cp ranks lie among those of the whole documents, at `ratio` tokens each.

    An entry is on the rank that has its last token.
    """

    def __init__(self, context: Context, ratio: int) -> None:
        self.cp = context.cp
        self.row_count = sum(context.lengths) // ratio + 1
        rows_by_rank = []
        for spans in context.spans_by_rank:
            positions = np.concatenate([np.arange(span.start, span.stop) for _, span in spans])
            ends = context.rows_of(spans)[(positions + 1) % ratio == 0]
            rows_by_rank.append(ends // ratio)
        self.counts = [len(rows) for rows in rows_by_rank]
        self.rows = upload(np.concatenate(rows_by_rank), context.device)

    @classmethod
    def of(cls, batch: Batch, ratio: int) -> "_EntryRows":
        assert batch.context is not None
        if (cls, ratio) not in batch.memo:
            batch.memo[cls, ratio] = cls(batch.context, ratio)
        return batch.memo[cls, ratio]

    def gather(self, share: Tensor) -> Tensor:
        entries = gather_rows(share, self.cp, self.counts)
        return entries.new_zeros(self.row_count, entries.shape[1]).index_copy(0, self.rows, entries)
