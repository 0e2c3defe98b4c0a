"""The input of an encoder: words, token types and learned positions."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from parallel.layers import Table, VocabularyTable
from zoo.blocks.embedding import Embedding
from zoo.blocks.scope import Scope
from zoo.core.batch import Batch
from zoo.core.prompt import Prompt


@dataclass(eq=False)
class TypedPrompt(Prompt):
    """A prompt in which some tokens are not of type 0, such as those of a pair's second text."""

    token_types: list[int] = field(default_factory=list)


class EncoderEmbedding(nn.Module):
    """`norm(words + types + positions)`, with those tables that it has, and then the block `then`.

    Tokens whose id is `padding_id` take the position of that number, and the others count on from it.
    """

    def __init__(
        self,
        at: Scope,
        table: VocabularyTable,
        *,
        norm: nn.Module,
        types: Table | None = None,
        positions: Table | None = None,
        padding_id: int | None = None,
        then: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.padding_id = padding_id
        self.words = Embedding(at, table)
        self.types = types
        self.positions = positions
        self.norm = norm
        self.then = then

    def forward(self, batch: Batch) -> Tensor:
        x = self.words(batch)
        if self.types is not None:
            x = self.kernels.add(x, self.types(_token_types(batch)))
        if self.positions is not None:
            positions = batch.positions
            if self.padding_id is not None:
                positions = batch.from_whole(partial(_unpadded_positions, padding_id=self.padding_id))
            x = self.kernels.add(x, self.positions(positions))
        x = self.norm(x)
        if batch.dropout:
            x = batch.dropped(x)
        return x if self.then is None else self.then(x, batch)


def _token_types(batch: Batch) -> Tensor:
    types = torch.zeros(len(batch.ids), dtype=torch.int64)
    for rows, chunk in batch.placed_chunks():
        if isinstance(chunk.prompt, TypedPrompt):
            types[rows] = torch.tensor(chunk.prompt.token_types[chunk.start : chunk.stop])
    return types.to(batch.ids.device)


def _unpadded_positions(batch: Batch, padding_id: int) -> Tensor:
    """RoBERTa's positions: `padding_id` for padding, and for other tokens their count on from there."""
    is_counted = batch.ids != padding_id
    for rows, chunk in batch.placed_chunks():
        if chunk.prompt.embeds is not None:  # such a prompt's ids are placeholders, and never padding
            is_counted[rows] = True
    running_count = is_counted.cumsum(0)
    sequence_starts = torch.arange(len(running_count), device=running_count.device) - batch.positions
    count_before_sequence = (running_count - is_counted.long())[sequence_starts]
    return (running_count - count_before_sequence) * is_counted + padding_id
