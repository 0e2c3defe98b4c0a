"""From token ids to the first layer's input."""

from torch import Tensor, nn

from parallel.layers import Table, VocabularyTable
from zoo.blocks.scope import Scope
from zoo.core.batch import Batch


class Embedding(nn.Module):
    """`project(scale * table[ids]) + positions`.

    Embeddings that come with a prompt take the place of the table's rows. They are multiplied by `scale` only
    if `scales_given`.
    """

    def __init__(
        self,
        at: Scope,
        table: VocabularyTable,
        *,
        scale: float = 1.0,
        scales_given: bool = False,
        project: nn.Module | None = None,
        positions: Table | None = None,
    ) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.adapters = at.adapters
        self.scale = scale
        self.embeds_scale = scale if scales_given else 1.0
        self.table = table
        self.project = project
        self.positions = positions

    def forward(self, batch: Batch) -> Tensor:
        x = self.table(batch.ids)
        if self.scale != 1:
            x = self.kernels.scale(x, self.scale)
        for rows, chunk in batch.placed_chunks():
            if chunk.prompt.embeds is None:
                continue
            embeds = chunk.prompt.embeds[chunk.start : chunk.stop]
            if len(embeds):
                scaled = embeds.to(x) * self.embeds_scale
                x = x.slice_scatter(scaled, start=rows.start, end=rows.start + len(embeds))
        if self.project is not None:
            x = self.project(x)
        if self.positions is not None:
            x = self.kernels.add(x, self.positions(batch.positions))
        return x
