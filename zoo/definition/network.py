"""One stage of a model, built from a family's definition."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from torch import Tensor, nn

from parallel.layers import VocabularyTable
from parallel.stage import PPMissingLayer, stage_layers
from zoo.blocks import Scope
from zoo.blocks.layer import fuse_adds_and_norms
from zoo.core.batch import Batch
from zoo.core.bundle import Boundary
from zoo.definition.family import Family


@dataclass(frozen=True)
class Task:
    """What the last stage is for. The other fields describe the head of the task "value"."""

    name: str
    key: str = "score"
    labels: int = 1
    bias: bool = False
    fresh: bool = False


class Network(nn.Module):
    """The layers `local`, with the embedding if they are the first, and the head if they are the last.

    A network that is only measured may build `only` some layers.
    """

    def __init__(
        self, family: Family, at: Scope, local: range, task: Task, only: Container[int] | None = None
    ) -> None:
        super().__init__()
        self.local, self.adapters = local, at.adapters
        self.first, self.last = local.start == 0, local.stop == family.depth
        self.inbound = self.outbound = Boundary(family.hidden_width)  # the blueprint adds the bundle
        table = family.table(at) if self.first else None
        if table is not None and not family.trains_padding:
            table.padding_id = family.config.get("pad_token_id")
        self.embedding = PPMissingLayer() if table is None else family.embedding(at, table)
        self.layers = stage_layers(
            family.depth,
            local if only is None else only,
            lambda i: family.layer(replace(at / family.layers_key / i, layer=i), i),
        )
        if at.kernels.fuses_add_and_norm:
            fuse_adds_and_norms(self.layers[index] for index in local)
        self.final = family.final(at) if self.last else PPMissingLayer()
        self.head: nn.Module
        if not self.last:
            self.head = PPMissingLayer()
        elif task.name == "embed":
            self.head = nn.Identity()
        elif task.name == "value":
            value_head = family.value_head(at, task.key, task.labels, task.bias)
            value_head.padding_id = family.config.get("pad_token_id")
            self.head = value_head
        elif family.tied:
            self.head = family.head(at, table or family.table(at))
        else:
            self.head = family.head(
                at, VocabularyTable(at / family.head_key, family.vocabulary, family.table_width)
            )

    def forward(
        self, batch: Batch, hidden: Tensor | None = None, watch: Callable[[int, Tensor], None] | None = None
    ) -> Tensor:
        """This stage's output, which on the last stage is the head's input.

        `hidden` is the previous stage's. `watch` is shown each layer's input under the layer's index, and the
        final states under the number of layers.
        """
        self.adapters.follow(batch)
        x = (
            self.embedding(batch)
            if hidden is None
            else self.inbound.unpack(hidden, len(batch.ids), batch.bundle)
        )
        for index in self.local:
            if watch:
                watch(index, x)
            x = self.layers[index](x, batch)
        if self.last:
            x = self.final(x)
            if watch:
                watch(self.local.stop, x)
        return x if self.last else self.outbound.pack(x, batch.bundle)
