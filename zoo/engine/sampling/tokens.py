"""The tokens of one step, on their way from the sampler to the scheduler."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

NOT_FINITE = "the model's logits are not finite; if its dtype is float16, try bfloat16"


@dataclass
class GrammarStates:
    """Of the rows that have a grammar, just before they draw."""

    ending: dict[int, frozenset[int]] = field(default_factory=dict)  # the tokens that would end each
    errors: dict[int, str] = field(default_factory=dict)


@dataclass
class SampledTokens:
    """A token for each row of a plan's `draws`, or for those of `rows`."""

    ids: np.ndarray
    logprobs: np.ndarray
    top: dict[int, dict[int, float]] = field(default_factory=dict)  # by place in `ids`, like `errors`
    errors: dict[int, str] = field(default_factory=dict)
    rows: np.ndarray | None = None  # all but those that follow a wrong draft
    drafts: dict[int, list[int]] = field(default_factory=dict)  # guesses at what comes next, by seat
    # The places whose grammar goes on. If one has drawn a stop token, that is text which the grammar needs.
    unmet: list[int] = field(default_factory=list)

    def wait(self) -> "SampledTokens":
        return self


class PendingTokens:
    """`top` holds, for rows that ask for them, the rows, their counts, and the best ids and log-probs."""

    def __init__(
        self,
        ids: Tensor,
        logprobs: Tensor,
        top: tuple[np.ndarray, np.ndarray, Tensor, Tensor] | None = None,
        grammars: GrammarStates | None = None,
    ) -> None:
        self.ids = ids
        self._top = top and top[:2]
        self._grammars = grammars or GrammarStates()
        self._host = [ids, logprobs, *(top[2:] if top else ())]
        self._arrived: torch.cuda.Event | None = None
        self._tokens: SampledTokens | None = None
        if ids.is_cuda:
            self._host = [part.to("cpu", non_blocking=True) for part in self._host]
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(ids.device))

    def wait(self) -> SampledTokens:
        if self._tokens is None:
            if self._arrived is not None:
                self._arrived.synchronize()
            ids, logprobs, *best = (part.numpy() for part in self._host)
            top = {}
            for row, count, top_ids, values in zip(
                *(p.tolist() for p in (*(self._top or ()), *best)), strict=True
            ):
                top[row] = dict(zip(top_ids[:count], values[:count], strict=True))
            errors = dict.fromkeys(np.isnan(logprobs).nonzero()[0].tolist(), NOT_FINITE)
            unmet = [row for row, ending in self._grammars.ending.items() if int(ids[row]) not in ending]
            self._tokens = SampledTokens(ids, logprobs, top, errors | self._grammars.errors, unmet=unmet)
        return self._tokens
