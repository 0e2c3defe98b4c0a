"""For blocks that look only a few tokens back: a cp rank fetches just the rows before each of its spans."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from parallel.rows import trade_rows
from zoo.core.batch import Batch, Sequences, upload
from zoo.core.context import Context, Span


class Lookback:
    """An axis on which each of this rank's spans follows the `length` tokens before it in its document.

    A span near its document's start follows as many as there are.
    """

    def __init__(self, context: Context, length: int) -> None:
        self.cp = context.cp
        device = context.device
        # A token's place is its row among the shares of all ranks, end to end.
        all_spans = [span for spans in context.spans_by_rank for span in spans]
        places = context.rows_of(all_spans).argsort()
        share_starts = np.cumsum([0, *context.counts])
        first_place, end_place = share_starts[self.cp.rank : self.cp.rank + 2]

        wanted_by_rank = []
        for spans in context.spans_by_rank:
            earlier_rows = context.rows_of([_before(span, length) for span in spans])
            wanted_by_rank.append(np.unique(places[earlier_rows]))
        given = [wanted[(wanted >= first_place) & (wanted < end_place)] for wanted in wanted_by_rank]
        fetched = wanted_by_rank[self.cp.rank]
        self._given_rows = upload(np.concatenate(given) - first_place, device)
        self._sent = [len(rows) for rows in given]
        self._received = np.diff(np.searchsorted(fetched, share_starts)).tolist()

        extended_spans = [_with_earlier(span, length) for span in context.spans]
        extended_places = places[context.rows_of(extended_spans)]
        is_in_span = _is_in_span(context.spans, extended_spans)
        fetched_rows = end_place - first_place + np.searchsorted(fetched, extended_places)
        self._order = upload(np.where(is_in_span, extended_places - first_place, fetched_rows), device)
        self._span_rows = upload(np.flatnonzero(is_in_span), device)

        lengths = np.array([len(span.positions) for span in extended_spans], np.int32)
        starts = np.cumsum([0, *lengths], dtype=np.int32)
        first_positions = np.array([span.positions.start for span in extended_spans], np.int32)
        # Each span and the tokens before it, as if they were a whole sequence.
        self.sequences = Sequences(upload(starts, device), upload(lengths, device), int(lengths.max()))
        # For each span, the row that its document's first token would have. That may be negative.
        self.origins = upload(starts[:-1] - first_positions, device)

    @classmethod
    def of(cls, batch: Batch, length: int) -> "Lookback":
        """The batch's lookback, which the first layer to ask works out."""
        assert batch.context is not None
        if (cls, length) not in batch.memo:
            batch.memo[cls, length] = cls(batch.context, length)
        return batch.memo[cls, length]

    def extend(self, share: Tensor) -> Tensor:
        """The rows of this axis, from each rank's rows for its tokens. Every cp rank must call this."""
        given = share.index_select(0, self._given_rows)
        fetched = trade_rows(given, self.cp, self._sent, self._received)
        return torch.cat([share, fetched]).index_select(0, self._order)

    def trim(self, extended: Tensor) -> Tensor:
        """The rows of this axis that belong to the spans themselves."""
        return extended.index_select(0, self._span_rows)


def _before(span: Span, length: int) -> Span:
    start = span.positions.start
    return Span(span.document, range(max(start - length, 0), start))


def _with_earlier(span: Span, length: int) -> Span:
    return Span(span.document, range(max(span.positions.start - length, 0), span.positions.stop))


def _is_in_span(spans: Sequence[Span], extended_spans: Sequence[Span]) -> np.ndarray:
    flags = []
    for span, extended in zip(spans, extended_spans, strict=True):
        flags.append(np.arange(extended.positions.start, extended.positions.stop) >= span.positions.start)
    return np.concatenate(flags)
