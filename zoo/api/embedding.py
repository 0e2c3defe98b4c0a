"""One vector for each prompt."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.api.handle import Handle
from zoo.api.prompts import Prompts
from zoo.engine.batch import Batch
from zoo.engine.passes import by_prompt

POOLINGS = {
    "last": lambda states: states[-1],
    "mean": lambda states: states.mean(0),
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
}


class Embedding(Handle):
    def embed(self, prompts: Prompts) -> Tensor:
        """Float32 `[prompts, width]`, of unit length."""
        vectors = self._read(prompts, partial(_pool, self._loaded.pooling or "last"))
        return F.normalize(torch.stack(vectors)) if vectors else torch.empty(0, self._family.table_width)


def _pool(pooling: str, head: nn.Module, hidden: Tensor, batch: Batch) -> list[Tensor]:
    return [POOLINGS[pooling](states) for states in by_prompt(hidden.float(), batch)]
