"""Which LoRA adapter each row of a batch takes. A rank keeps each adapter in a numbered adapter slot."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

NO_ADAPTER = -1
TRAINED_ADAPTER = 0  # the slot of the adapter that `lora=` trains. Added adapters have the slots after it.


class AdapterChoice:
    """The adapters of the batch that is passing through a network. All the network's products share one."""

    def __init__(self) -> None:
        self.slots: Tensor | int = NO_ADAPTER  # int64 [tokens, 1], or an int if all rows have the same
        self.dropout_seed: int | None = None

    def follow(self, batch: Any) -> None:
        """Take the adapters of a `Batch` that is about to pass through."""
        self.slots = batch.adapters
        self.dropout_seed = batch.dropout_seed

    def for_rows(self, x: Tensor) -> Tensor:
        """The adapter slot of each row of `x`, as int64 `[rows, 1]`."""
        if isinstance(self.slots, int):
            return torch.full((len(x), 1), self.slots, dtype=torch.int64, device=x.device)
        if len(self.slots) != len(x):
            raise ValueError("an adapted layer's rows are not the batch's tokens; use at.adapters.only(slot)")
        return self.slots

    @contextmanager
    def only(self, slot: Tensor | int) -> Iterator[None]:
        """Choose the adapter for rows that are not the batch's tokens, such as those of a prompt's images."""
        batch_slots = self.slots
        self.slots = slot
        try:
            yield
        finally:
            self.slots = batch_slots
