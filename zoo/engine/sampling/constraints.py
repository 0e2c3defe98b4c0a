"""The tokens that each request's grammar allows next."""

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


class Constraints:
    def __init__(self, device: torch.device, seats: int, vocabulary: int) -> None:
        self.device, self.vocabulary = device, vocabulary
        self.tables: dict[str, TokenTable] = {}  # the caller sends each before its first grammar
        self._matchers: list[Any] = [None] * seats
        self._used = np.zeros(seats, bool)
        self._masks = np.full((seats, 4 * -(-vocabulary // 32)), 255, np.uint8)  # a bit for each token
        self._bits = upload(1 << np.arange(8, dtype=np.uint8), device)
        self._thread = ThreadPoolExecutor(1, "zoo-grammars")
        self._unfinished: list[Callable[[], object]] = []

    def admit(self, seat: int, grammar: Grammar | None, ends: Sequence[int], output: np.ndarray) -> None:
        """`ends` are the request's stop tokens, and `output` is what it has generated already."""
        if grammar or self._used[seat]:
            self._used[seat] = bool(grammar)
            self._meanwhile(partial(self._start, seat, grammar, ends, output.tolist()))

    def apply(self, scores: Tensor, seats: np.ndarray) -> tuple[Tensor, GrammarStates]:
        states = GrammarStates()
        if not len(rows := self._used[seats].nonzero()[0]):
            return scores, states
        while self._unfinished:
            self._unfinished.pop(0)()
        for row in rows.tolist():
            matcher = self._matchers[seats[row]]
            states.ending[row] = matcher.ending
            if error := matcher.error:
                states.errors[row] = f"the grammar cannot go on: {error}"
        refused = (upload(self._masks[seats], self.device)[:, :, None] & self._bits) == 0
        return scores.masked_fill(refused.flatten(1)[:, : self.vocabulary], -torch.inf), states

    def note(self, seats: np.ndarray, drawn: PendingTokens) -> None:
        if len(rows := self._used[seats].nonzero()[0]):
            self._meanwhile(partial(self._advance, seats[rows], rows, drawn))

    def _meanwhile(self, work: Callable[[], None]) -> None:
        """Do `work` while the model runs. A GPU leaves this thread free for it once the step is launched."""
        self._unfinished.append(self._thread.submit(work).result if self.device.type == "cpu" else work)

    def _start(self, seat: int, grammar: Grammar | None, ends: Sequence[int], output: list[int]) -> None:
        self._matchers[seat] = None
        self._masks[seat] = 255
        if grammar:
            self._matchers[seat] = Matcher(self.tables[grammar.table], grammar.text, ends, grammar.cuts)
            self._consume(seat, output)

    def _advance(self, seats: np.ndarray, rows: np.ndarray, drawn: PendingTokens) -> None:
        for seat, token in zip(seats.tolist(), drawn.wait().ids[rows].tolist(), strict=True):
            self._consume(seat, [token])

    def _consume(self, seat: int, tokens: list[int]) -> None:
        self._matchers[seat].consume(tokens)
        self._masks[seat] = self._matchers[seat].mask()
