"""Pools a prompt's final hidden states into one vector. This runs on the ranks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from zoo.core.batch import Batch
from zoo.engine.readers import ChunkResults, read_whole_prompts


def _mean_sqrt_length(states: Tensor, skipped: int) -> Tensor:
    return states[skipped:].sum(0) / (len(states) - skipped) ** 0.5


def _weighted_mean(states: Tensor, skipped: int) -> Tensor:
    weights = torch.arange(skipped + 1, len(states) + 1).to(states)
    return weights @ states[skipped:] / weights.sum()


# Each pooling takes a prompt's float32 states, and the number of leading tokens to leave out.
POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "last": lambda states, skipped: states[-1],
    "mean": lambda states, skipped: states[skipped:].mean(0),
    "cls": lambda states, skipped: states[skipped],
    "max": lambda states, skipped: states[skipped:].amax(0),
    "mean_sqrt_len_tokens": _mean_sqrt_length,
    "weightedmean": _weighted_mean,
}


def read_pooled(
    modes: Sequence[str], skipped: int, head: nn.Module, hidden: Tensor, batch: Batch
) -> ChunkResults:
    """The concatenation of a prompt's vectors under each of `modes`."""

    def pool(states: Tensor) -> Tensor:
        states = states.float()
        return torch.cat([POOLINGS[mode](states, skipped) for mode in modes])

    return read_whole_prompts(pool, hidden, batch)
