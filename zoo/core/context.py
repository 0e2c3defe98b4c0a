"""Context parallelism: how the cp ranks divide the tokens of a batch's documents."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallel.communicator import Communicator
from parallel.partition import split
from parallel.rows import gather_rows, join_rows


class Span(NamedTuple):
    """Consecutive tokens of one document."""

    document: int
    positions: range


def divide_documents(lengths: Sequence[int], ranks: int) -> list[list[Span]]:
    """Each rank's spans, in the order of the documents. A rank may get none.

    A later token attends to more keys. So a document is cut into 2 x `ranks` spans, and each rank takes an
    early one and the late one that mirrors it.
    """
    spans: list[list[Span]] = [[] for _ in range(ranks)]
    first_rank = 0
    for document, length in enumerate(lengths):
        counts = [len(split(length, ranks, turn)) for turn in range(ranks)]
        start = 0
        stop = length
        for turn, count in enumerate(counts):
            early = range(start, start + count // 2)
            late = range(stop - (count - len(early)), stop)
            start = early.stop
            stop = late.start
            parts = [range(early.start, late.stop)] if start == stop else [early, late]
            spans[(first_rank + turn) % ranks] += [Span(document, part) for part in parts if part]
        # The next document's spare tokens go to the ranks that got none of this one's.
        first_rank = (first_rank + length) % ranks
    return spans


class Context:
    """The tokens of a batch's documents, divided among the `cp` ranks. Each rank computes on its share.

    The whole axis has the documents end to end. So that no kernel meets an empty batch, a rank without tokens
    gets a filler: a further document of one token, which counts for nothing.
    """

    def __init__(self, cp: Communicator, lengths: Sequence[int], device: torch.device) -> None:
        self.cp = cp
        self.device = device
        self.document_count = len(lengths)  # without the fillers, as is `token_count`
        self.token_count = sum(lengths)
        self.lengths = list(lengths)
        self.spans_by_rank = divide_documents(lengths, cp.size)
        for spans in self.spans_by_rank:
            if not spans:
                spans.append(Span(len(self.lengths), range(1)))
                self.lengths.append(1)
        self.spans = self.spans_by_rank[cp.rank]
        self.counts = [sum(len(span.positions) for span in spans) for spans in self.spans_by_rank]
        self.starts = list(accumulate(self.lengths, initial=0))  # of each document on the whole axis

    @property
    def has_filler(self) -> bool:
        """Whether this rank's only token is a filler."""
        return self.spans[0].document >= self.document_count

    @cached_property
    def rows(self) -> Tensor:
        """Where this rank's tokens lie on the whole axis."""
        return torch.from_numpy(self.rows_of(self.spans)).to(self.device)

    @cached_property
    def rows_by_rank(self) -> Tensor:
        """The `rows` of all ranks, end to end."""
        rows = np.concatenate([self.rows_of(spans) for spans in self.spans_by_rank])
        return torch.from_numpy(rows).to(self.device)

    @cached_property
    def order(self) -> Tensor:
        """The indices that take the ranks' shares, end to end, to the order of the whole axis."""
        return self.rows_by_rank.argsort()

    def gather(self, share: Tensor) -> Tensor:
        """The whole axis, for each rank to read for its own tokens. The ranks' gradients are summed."""
        return gather_rows(share, self.cp, self.counts).index_select(0, self.order)

    def join(self, share: Tensor) -> Tensor:
        """The documents' rows, for every rank to do the same work on. The fillers are left out."""
        return join_rows(share, self.cp, self.counts).index_select(0, self.order[: self.token_count])

    def take(self, documents: Tensor, filler: float = 0) -> Tensor:
        """This rank's share of a tensor that has a row for each of the documents' tokens."""
        if self.has_filler:
            return documents.new_full((1, *documents.shape[1:]), filler)
        return documents.index_select(0, self.rows)

    def rows_of(self, spans: Sequence[Span]) -> np.ndarray:
        """Where the tokens of `spans` lie on the whole axis."""
        rows = [np.arange(span.start, span.stop) + self.starts[document] for document, span in spans]
        return np.concatenate(rows)
