"""Per-layer embeddings: a short row for each token and layer, made once and carried in the bundle."""

import torch
from torch import Tensor, nn

from parallel.layers import Linear, VocabularyTable
from zoo.blocks.bundle import BundleReader, BundleWriter
from zoo.blocks.norms import RMSNorm
from zoo.blocks.scope import Scope
from zoo.blocks.weight import Weight
from zoo.core.batch import Batch
from zoo.kernels.activations import activation_name


class PerLayerEmbedding(nn.Module):
    """Gives what `embedding` does, and writes each layer's row: a table's, plus a projection of that result.

    Each layer has an entry of its own, so a stage sends on only those that are still needed. The table's row
    for `padding` does not learn.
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
        self.kernels, self.embedding, self.size = at.kernels, embedding, size
        self.table_scale = torch.tensor(size**0.5, dtype=at.dtype, device="cpu").item()
        self.projection_scale = width**-0.5
        self.table = VocabularyTable(at / "embed_tokens_per_layer", rows, depth * size)
        self.table.padding_id = padding
        self.projection = Linear(at / "per_layer_model_projection", width, depth * size)
        self.norm = RMSNorm(at / "per_layer_projection_norm", size, eps)
        self.writers = nn.ModuleList(BundleWriter(at, _entry(index), size) for index in range(depth))

    def forward(self, batch: Batch) -> Tensor:
        kernels, x = self.kernels, self.embedding(batch)
        projected = kernels.scale(self.projection(x), self.projection_scale).unflatten(1, (-1, self.size))
        found = self.table(batch.ids)
        summed = kernels.add(self.norm(projected).flatten(1), found, self.table_scale)
        for write, rows in zip(
            self.writers, kernels.scale(summed, 0.5**0.5).split(self.size, 1), strict=True
        ):
            write(rows, batch)
        return x


class PerLayerInput(nn.Module):
    """This layer's row, gated by the hidden states. Its layers are too narrow to be worth an all-reduce."""

    def __init__(self, at: Scope, index: int, width: int, size: int, activation: str) -> None:
        super().__init__()
        self.kernels, self.activation = at.kernels, activation_name(activation)
        self.rows = BundleReader(_entry(index))
        self.gate = Linear(at / "per_layer_input_gate", width, size)
        self.projection = Linear(at / "per_layer_projection", size, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.projection(self.kernels.activate(self.gate(x), self.activation) * self.rows(batch))


class LayerScalar(nn.Module):
    """The hidden states times the stored number `key`, which is not trained."""

    def __init__(self, at: Scope, key: str) -> None:
        super().__init__()
        self.factor = Weight(at, key, 1, trained=False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return x * self.factor()


def _entry(index: int) -> str:
    return f"per_layer_input.{index}"
