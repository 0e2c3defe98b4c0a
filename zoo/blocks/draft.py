"""The start of a checkpoint's draft layers, which predict the token after the next."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from parallel.layers import Linear, VocabularyTable
from zoo.blocks.scope import Scope
from zoo.core.batch import Batch
from zoo.core.bundle import DRAFTED_FROM


@dataclass(frozen=True)
class DraftLayers:
    """Where a checkpoint stores its layers for multi-token prediction.

    `layers` maps each draft layer's key to the index of an ordinary layer that is built the same way.
    """

    layers: Mapping[str, int]
    norm: Callable[[Scope], nn.Module]
    final_norm: str
    root: str  # under which the three keys below lie
    embedding_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    projection: str = "eh_proj"


class DraftEmbedding(nn.Module):
    """A token's embedding and the model's final state at the token before, normed and projected as one."""

    def __init__(self, at: Scope, table: VocabularyTable, width: int, keys: DraftLayers) -> None:
        super().__init__()
        self.table = table
        self.project = Linear(at / keys.projection, 2 * width, width)
        self.embedding_norm = keys.norm(at / keys.embedding_norm)
        self.hidden_norm = keys.norm(at / keys.hidden_norm)

    def forward(self, batch: Batch) -> Tensor:
        embedded = self.table(batch.ids)
        hidden = batch.bundle.tensors[DRAFTED_FROM]
        return self.project(torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], 1))
