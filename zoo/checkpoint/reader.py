"""How a `Checkpoint` gets at its stored tensors."""

from collections.abc import Callable, Mapping
from functools import cached_property

from loaders.formats.peft.trained_base import weights_digest
from loaders.tensors.sources import Source, Stored


class TensorReader:
    """Opens all of a checkpoint's files at once. Launched ranks use a subclass, which divides the shards."""

    def __init__(self, open_all: Callable[[], Source]) -> None:
        self.open_all = open_all

    @cached_property
    def whole(self) -> Source:
        return self.open_all()

    @property
    def source(self) -> Source:
        """The tensors under the names that they have on disk."""
        return self.whole

    def headers_for_dtype(self) -> Mapping[str, Stored]:
        """Enough tensors to tell the dtype of a model whose config names none."""
        return self.source.tensors

    def headers_for_value_head(self) -> Mapping[str, Stored]:
        """Tensors among which is the value head, if there is one."""
        return self.source.tensors

    def digest(self) -> str:
        """What an adapter records of the weights that it was trained on."""
        return weights_digest(self.source)
