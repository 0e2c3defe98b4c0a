"""The one log-softmax, of generation, scoring and training."""

from typing import NamedTuple

import torch
from torch import Tensor

from zoo.kernels.torch.rows import NEGLIGIBLE, row_pieces

_FLOAT32 = torch.finfo(torch.float32)


class Softmax(NamedTuple):
    """A summary of each row of logits, from which any of its log-probs follows.

    `top` is the largest logit, and `log_total` the log of the sum of `exp((logit - top) / temperature)`.
    """

    ids: Tensor  # int64: the first of the largest logits
    top: Tensor
    log_total: Tensor
    entropy: Tensor | None
    temperatures: Tensor | None

    def logprobs(self, logits: Tensor) -> Tensor:
        """The log-probs of `[rows, count]` logits that were picked from the rows."""
        shifted = logits - self.top[:, None]
        if self.temperatures is not None:
            shifted /= self.temperatures[:, None]
        return shifted.sub_(self.log_total[:, None])

    def of_rows(self, rows: Tensor) -> "Softmax":
        entropy = None if self.entropy is None else self.entropy[rows]
        temperatures = None if self.temperatures is None else self.temperatures[rows]
        return Softmax(self.ids[rows], self.top[rows], self.log_total[rows], entropy, temperatures)


def temperatures_for(logits: Tensor, temperature: float) -> Tensor | None:
    """One temperature for every row."""
    if temperature == 1:
        return None
    within = min(max(temperature, _FLOAT32.tiny), _FLOAT32.max)
    return logits.new_full((len(logits),), within, dtype=torch.float32)


def softmax(logits: Tensor, temperatures: Tensor | None, entropy: bool) -> Softmax:
    """As `Kernels.softmax`."""
    top, ids = logits.max(-1)
    top = top.float()
    total, moment = top.new_zeros(2, len(logits))
    for rows in row_pieces(logits):
        shifted = logits[rows] - top[rows, None]  # first, so that a tiny temperature cannot overflow
        if temperatures is not None:
            shifted /= temperatures[rows, None]
        weights = shifted.clamp_(min=NEGLIGIBLE).exp()
        total[rows] = weights.sum(1)
        if entropy:
            moment[rows] = weights.mul_(shifted).sum(1)
    log_total = total.log()
    return Softmax(ids, top, log_total, log_total - moment / total if entropy else None, temperatures)
