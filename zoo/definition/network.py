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
    """What the last stage is for: "generate", "embed" or "value". The other fields describe a value head."""

    name: str
    key: str = "score"
    labels: int = 1
    bias: bool = False
    fresh: bool = False  # whether the head starts from random values, and not from the checkpoint's


class Network(nn.Module):
    """The layers `local`, with the embedding if they are the first, and the head if they are the last.

    A network that is measured but never run may save time by building `only` some of its layers.
    """

    def __init__(
        self, family: Family, at: Scope, local: range, task: Task, only: Container[int] | None = None
    ) -> None:
        super().__init__()
        self.local = local
        self.adapters = at.adapters
        self.first = local.start == 0
        self.last = local.stop == family.depth
        # If entries of the bundle cross stages, `Blueprint.build` replaces both boundaries.
        self.inbound = Boundary(family.hidden_width)
        self.outbound = Boundary(family.hidden_width)

        table = None
        self.embedding: nn.Module = PPMissingLayer()
        if self.first:
            table = _embedding_table(family, at)
            self.embedding = family.embedding(at, table)

        def build_layer(index: int) -> nn.Module:
            return family.layer(replace(at / family.layers_key / index, layer=index), index)

        self.layers = stage_layers(family.depth, local if only is None else only, build_layer)
        if at.kernels.fuses_add_and_norm:
            fuse_adds_and_norms(self.layers[index] for index in local)

        self.final = family.final(at) if self.last else PPMissingLayer()
        self.head = _head(family, at, task, table) if self.last else PPMissingLayer()

    def forward(
        self, batch: Batch, hidden: Tensor | None = None, watch: Callable[[int, Tensor], None] | None = None
    ) -> Tensor:
        """This stage's output, which on the last stage is the head's input.

        `hidden` is the previous stage's output. `watch` is called with each layer's index and input, and
        then with the number of layers and the final states.
        """
        self.adapters.follow(batch)
        if hidden is None:
            states = self.embedding(batch)
        else:
            states = self.inbound.unpack(hidden, len(batch.ids), batch.bundle)

        for index in self.local:
            if watch:
                watch(index, states)
            states = self.layers[index](states, batch)

        if not self.last:
            return self.outbound.pack(states, batch.bundle)
        states = self.final(states)
        if watch:
            watch(self.local.stop, states)
        return states


def _embedding_table(family: Family, at: Scope) -> VocabularyTable:
    table = family.table(at)
    if not family.trains_padding:
        table.padding_id = family.config.get("pad_token_id")
    return table


def _head(family: Family, at: Scope, task: Task, embedding_table: VocabularyTable | None) -> nn.Module:
    """The head for `task`. `embedding_table` is None unless the last stage is also the first."""
    if task.name == "embed":
        return nn.Identity()
    if task.name == "value":
        value_head = family.value_head(at, task.key, task.labels, task.bias)
        value_head.padding_id = family.config.get("pad_token_id")
        return value_head
    if family.tied:
        table = embedding_table or family.table(at)
    else:
        table = VocabularyTable(at / family.head_key, family.vocabulary, family.table_width)
    return family.head(at, table)
