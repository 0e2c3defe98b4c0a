"""Masks the tokens that a request's grammar does not allow next."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.core.batch import upload
from zoo.engine.sampling.params import Grammar
from zoo.engine.sampling.tokens import GrammarStates, PendingTokens
from zoo.text.grammars.matcher import Matcher
from zoo.text.grammars.token_table import TokenTable

_ALL_ALLOWED = 0xFF


class Constraints:
    """Keeps a matcher and a mask for each slot. They advance while the model computes the next step."""

    def __init__(self, device: torch.device, slot_count: int, vocab_size: int) -> None:
        self.device = device
        self.vocab_size = vocab_size
        self.tables: dict[str, TokenTable] = {}  # the caller sends each before the first grammar that uses it
        self._has_grammar = np.zeros(slot_count, bool)
        self._matchers: list[Any] = [None] * slot_count
        # A mask has a bit for each token, in whole 32-bit words as llguidance writes it.
        mask_bytes = 4 * math.ceil(vocab_size / 32)
        self._masks = np.full((slot_count, mask_bytes), _ALL_ALLOWED, np.uint8)
        self._bits_of_a_byte = upload(1 << np.arange(8, dtype=np.uint8), device)
        self._thread = ThreadPoolExecutor(1, "zoo-grammars")
        self._deferred: list[Callable[[], object]] = []  # calling each in order brings the masks up to date

    def admit(self, slot: int, grammar: Grammar | None, stop_ids: Sequence[int], output: np.ndarray) -> None:
        """`output` is what the request has generated already, before it was preempted."""
        if grammar or self._has_grammar[slot]:
            self._has_grammar[slot] = bool(grammar)
            self._defer(partial(self._start, slot, grammar, stop_ids, output.tolist()))

    def apply(self, scores: Tensor, slots: np.ndarray) -> tuple[Tensor, GrammarStates]:
        states = GrammarStates()
        rows = self._has_grammar[slots].nonzero()[0]
        if not len(rows):
            return scores, states
        while self._deferred:
            finish = self._deferred.pop(0)
            finish()
        for row in rows.tolist():
            matcher = self._matchers[slots[row]]
            states.ending_ids[row] = matcher.ending
            if error := matcher.error:
                states.errors[row] = f"the grammar cannot go on: {error}"
        masks = upload(self._masks[slots], self.device)
        is_refused = (masks[:, :, None] & self._bits_of_a_byte) == 0
        return scores.masked_fill(is_refused.flatten(1)[:, : self.vocab_size], -torch.inf), states

    def advance(self, slots: np.ndarray, tokens: PendingTokens) -> None:
        """Give each row's matcher the token that the row has sampled."""
        rows = self._has_grammar[slots].nonzero()[0]
        if len(rows):
            self._defer(partial(self._consume_step, slots[rows], rows, tokens))

    def _defer(self, work: Callable[[], None]) -> None:
        """Have `work` done while the model runs."""
        if self.device.type == "cpu":
            future = self._thread.submit(work)
            self._deferred.append(future.result)
        else:
            # Once a GPU's step is launched, this thread is free to do the work itself.
            self._deferred.append(work)

    def _start(self, slot: int, grammar: Grammar | None, stop_ids: Sequence[int], output: list[int]) -> None:
        self._matchers[slot] = None
        self._masks[slot] = _ALL_ALLOWED
        if grammar:
            self._matchers[slot] = Matcher(
                self.tables[grammar.table], grammar.text, stop_ids, grammar.stop_ids
            )
            self._consume(slot, output)

    def _consume_step(self, slots: np.ndarray, rows: np.ndarray, tokens: PendingTokens) -> None:
        ids = tokens.wait().ids[rows]
        for slot, token in zip(slots.tolist(), ids.tolist(), strict=True):
            self._consume(slot, [token])

    def _consume(self, slot: int, ids: list[int]) -> None:
        self._matchers[slot].consume(ids)
        self._masks[slot] = self._matchers[slot].mask()
