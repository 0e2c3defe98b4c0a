"""How one request's tokens are drawn."""

from typing import NamedTuple

import numpy as np

BIAS = np.dtype([("token", np.int32), ("bias", np.float32)])


class Grammar(NamedTuple):
    table: str  # the key of the token table, which the ranks have been sent
    text: str  # as llguidance takes it
    cuts: tuple[int, ...] = ()  # the stop tokens that the caller gave, which need not wait for its end


class SamplingParams(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_logprobs: int = 0
    logit_bias: bytes = b""  # an array of `BIAS`, which costs little to send however long it is
    min_tokens: int = 0
    grammar: Grammar | None = None

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)
