"""The records and the learning rate of each step. Both follow from the step's number, so a run can resume."""

import itertools
import random
from collections.abc import Iterator


def shuffled_batches(record_count: int, batch_size: int, seed: int) -> Iterator[list[int]]:
    """Each step's record indices, without end. Every epoch has a new order, and may end in a short batch."""
    for epoch in itertools.count():
        order = random.Random(f"{seed}/{epoch}").sample(range(record_count), record_count)
        for start in range(0, record_count, batch_size):
            yield order[start : start + batch_size]


def lr_factor(step: int, warmup: int, total_steps: int) -> float:
    """The share of the learning rate for a step, counted from 0. It rises to 1 and falls to 0, linearly."""
    if step < warmup:
        return (step + 1) / warmup
    return max(total_steps - step, 0) / max(total_steps - warmup, 1)
