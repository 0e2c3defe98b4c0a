"""Ranks that talk through torch.distributed's store, which is all that they have until they are connected."""

import itertools
import json
from datetime import timedelta
from typing import Any

import torch.distributed as dist


class StoreGroup:
    """`size` ranks that share `store`. Each waits up to `timeout` seconds for the others."""

    def __init__(self, store: dist.Store, name: str, rank: int, size: int, timeout: float) -> None:
        # One store can serve several groups of one name. Each rank counts its own, and so all agree.
        number = store.add(f"{name}-count-{rank}", 1)
        self.name = f"{name}-{number}"
        self.store = dist.PrefixStore(self.name, store)
        self.rank = rank
        self.size = size
        self._timeout = timeout
        self._gather_numbers = itertools.count()

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value. Whoever reaches the store can write to it, so values travel as JSON."""
        prefix = f"all-gather-{next(self._gather_numbers)}"
        keys = [f"{prefix}-{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        try:
            self.store.wait(keys, timedelta(seconds=self._timeout))
        except RuntimeError as error:
            late_ranks = [f"rank {rank}" for rank, key in enumerate(keys) if not self.store.check([key])]
            raise RuntimeError(f"{', '.join(late_ranks)} did not join within {self._timeout:g} s") from error
        return [json.loads(stored) for stored in self.store.multi_get(keys)]
