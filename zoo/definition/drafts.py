"""A checkpoint's draft layers as a small model, which has the checkpoint's embedding and head."""

from dataclasses import replace

from torch import nn

from parallel.layers import VocabularyTable
from zoo.blocks import LanguageHead, Scope
from zoo.blocks.draft import DraftEmbedding, DraftLayers
from zoo.definition.family import Family


class DraftFamily(Family):
    """The model that `draft="mtp"` runs. `keys` says where the checkpoint of `main` has its draft layers."""

    def __init__(self, main: Family, keys: DraftLayers) -> None:
        # It takes the main family's sizes and names, and reads no config itself.
        vars(self).update(vars(main), head_key=main.head_key, naming=main.naming)
        self.main = main
        self.keys = keys
        self.depth = len(keys.layers)

    def table(self, at: Scope) -> VocabularyTable:
        return self.main.table(at)

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        return DraftEmbedding(at / self.keys.root, table, self.width, self.keys)

    def layer(self, at: Scope, index: int) -> nn.Module:
        """A draft layer is built like one of the main model's layers, under a key of its own."""
        key, main_index = list(self.keys.layers.items())[index]
        return self.main.layer(replace(at, key=key), main_index)

    def final(self, at: Scope) -> nn.Module:
        return self.keys.norm(at / self.keys.final_norm)

    def head(self, at: Scope, table: VocabularyTable) -> LanguageHead:
        return self.main.head(at, table)
