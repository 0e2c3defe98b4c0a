"""Features from within a tower, which are added to the hidden states after the first layers."""

from torch import Tensor, nn

from parallel.sequence import TokenShares
from zoo.blocks import BundleReader, BundleWriter, Embedding, Scope
from zoo.blocks.vision.parts import ImageEmbedding
from zoo.core.batch import Batch


class DeepstackEmbedding(ImageEmbedding):
    """For a tower that gives `count` more features beside each row. They go into the bundle.

    Tokens that belong to no image have zeros there, so a decode step is like any other.
    """

    def __init__(self, at: Scope, words: Embedding, tower: nn.Module, width: int, count: int) -> None:
        super().__init__(words, tower)
        self.writers = nn.ModuleList(BundleWriter(at, _entry(index), width) for index in range(count))

    def forward(self, batch: Batch) -> Tensor:
        x = self.words(batch)
        zeros = x.new_zeros(x.shape)
        additions = [zeros] * len(self.writers)
        if image_features := self.features(batch, x):
            targets, features = image_features
            input_features, *deep_features = features.split(x.shape[1], 1)
            x = x.index_copy(0, targets, input_features)
            additions = [zeros.index_copy(0, targets, feature) for feature in deep_features]
        for write, rows in zip(self.writers, additions, strict=True):
            write(rows, batch)
        return x


class DeepstackAddition(nn.Module):
    """Adds the tower's feature number `index`."""

    takes_shares = True

    def __init__(self, at: Scope, index: int) -> None:
        super().__init__()
        self.kernels = at.kernels
        self.features = BundleReader(_entry(index))

    def forward(self, x: Tensor, batch: Batch, shares: TokenShares | None = None) -> Tensor:
        features = self.features(batch)
        return self.kernels.add(x, features if shares is None else shares.divide(features))


def _entry(index: int) -> str:
    return f"deepstack.{index}"
