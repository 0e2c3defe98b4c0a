"""The block through which a recurrent layer keeps its state between the steps of generation."""

import torch
from torch import Tensor

from zoo.blocks.scope import Scope
from zoo.core.batch import Batch
from zoo.core.state import Slot, SlotRows, Stateful


class Slots(Stateful):
    """Declares one tensor of `shape` for each sequence.

    In generation, a call with the batch gives these tensors. In scoring and training it gives None.
    """

    def __init__(self, at: Scope, *shape: int, dtype: torch.dtype | None = None) -> None:
        super().__init__(at.layer, Slot(shape, dtype or at.dtype))
        self.slots: Tensor | None = None

    def bind(self, *memory: Tensor) -> None:
        self.slots = memory[0] if memory else None

    def forward(self, batch: Batch) -> SlotRows | None:
        if batch.cache is None or self.slots is None:
            return None
        self.claim(batch.memo)
        return SlotRows(values=self.slots, seats=batch.cache.slots)
