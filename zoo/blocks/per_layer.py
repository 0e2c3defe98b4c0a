"""Per-layer embeddings: a short row for each token and layer, made once and carried in the bundle."""

import torch
from torch import Tensor, nn

from parallel.layers import Linear, VocabularyTable
from parallel.sequence import TokenShares
from zoo.blocks.bundle import BundleReader, BundleWriter
from zoo.blocks.norms import RMSNorm
from zoo.blocks.scope import Scope
from zoo.blocks.weight import Weight
from zoo.core.batch import Batch
from zoo.kernels.activations import activation_name


class PerLayerEmbedding(nn.Module):
    """Returns the result of `embedding`, and writes a row for each layer into the bundle.

    A layer's row is looked up in a table, and a projection of the embedding is added to it. Each layer has an
    entry of its own, so a stage sends on only the entries that later layers need. The table's row for
    `padding` does not learn.
    """

    def __init__(
        self,
        at: Scope,
        embedding: nn.Module,
        *,
        width: int,
        rows: int,
        depth: int,
        size: int,
        eps: float,
        padding: int | None,
    ) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.embedding = embedding
        self.size = size
        self.table_scale = torch.tensor(size**0.5, dtype=at.dtype, device="cpu").item()
        self.projection_scale = width**-0.5
        self.table = VocabularyTable(at / "embed_tokens_per_layer", rows, depth * size)
        self.table.padding_id = padding
        self.projection = Linear(at / "per_layer_model_projection", width, depth * size)
        self.norm = RMSNorm(at / "per_layer_projection_norm", size, eps)
        self.writers = nn.ModuleList(BundleWriter(at, _entry(index), size) for index in range(depth))

    def forward(self, batch: Batch) -> Tensor:
        kernels = self.kernels
        x = self.embedding(batch)
        projected = kernels.scale(self.projection(x), self.projection_scale).unflatten(1, (-1, self.size))
        looked_up = self.table(batch.ids)
        summed = kernels.add(self.norm(projected).flatten(1), looked_up, self.table_scale)
        rows_by_layer = kernels.scale(summed, 0.5**0.5).split(self.size, 1)
        for write, rows in zip(self.writers, rows_by_layer, strict=True):
            write(rows, batch)
        return x


class PerLayerInput(nn.Module):
    """This layer's row, gated by the hidden states. Its layers are too narrow to be worth an all-reduce."""

    def __init__(self, at: Scope, index: int, width: int, size: int, activation: str) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.activation = activation_name(activation)
        self.rows = BundleReader(_entry(index))
        self.gate = Linear(at / "per_layer_input_gate", width, size)
        self.projection = Linear(at / "per_layer_projection", size, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        gate = self.kernels.activate(self.gate(x), self.activation)
        return self.projection(gate * self.rows(batch))


class LayerScalar(nn.Module):
    """The hidden states times the stored number `key`, which is not trained."""

    takes_shares = True

    def __init__(self, at: Scope, key: str) -> None:
        super().__init__()
        self.factor = Weight(at, key, 1, trained=False)

    def forward(self, x: Tensor, batch: Batch, shares: TokenShares | None = None) -> Tensor:
        return x * self.factor()


def _entry(index: int) -> str:
    return f"per_layer_input.{index}"
