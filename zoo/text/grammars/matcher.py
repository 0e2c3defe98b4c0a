"""One output's way through its grammar."""

from collections.abc import Iterable, Sequence

import numpy as np

from zoo.text.grammars.token_table import TokenTable


class Matcher:
    """`ends` are the request's stop tokens. Any of them may be drawn where the grammar is met.

    Those in `cuts` are the caller's own, which end the output wherever the grammar lets them be drawn.
    It never raises, but has an `error` from the moment that something is wrong.
    """

    def __init__(
        self, table: TokenTable, grammar: str, ends: Sequence[int], cuts: Sequence[int] = ()
    ) -> None:
        self._table = table
        self._matcher = table.compile(grammar).result().deep_copy()
        self._ends = frozenset(ends)
        self._cuts = frozenset(cuts)
        self._special_ends = [token for token in ends if table.is_special(token)]
        self._nameable = np.array(list(table.nameable), np.int64)
        self._end_mask = np.zeros(len(table.pieces) // 8, np.uint8)
        _allow(self._end_mask, np.array(ends, np.int64))
        # The tokens that would end the output now. Any other stop token is text that the grammar needs.
        self.ending: frozenset[int] = frozenset()

    @property
    def error(self) -> str:
        return self._matcher.get_error().partition("\n")[0]

    def consume(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            alias = self._table.aliases.get(token)
            if token in self.ending:
                self._matcher.consume_token(self._table.end)
            elif alias is not None and self._matcher.validate_tokens([alias]):
                self._matcher.consume_token(alias)
            else:
                self._matcher.consume_token(token)

    def mask(self) -> np.ndarray:
        """A bit for each token that may come next. It also brings `ending` up to date."""
        found = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        size = len(self._end_mask)
        if self._matcher.is_error():  # the request fails, whichever token it draws
            return np.full(size, 255, np.uint8)
        mask = found[:size].copy()
        named = np.unpackbits(found[size:], count=len(self._nameable), bitorder="little")
        _allow(mask, self._nameable[named.view(bool)])
        if self._matcher.is_accepting():
            self.ending = self._ends
            return mask | self._end_mask
        named_ends = [token for token in self._special_ends if mask[token >> 3] >> (token & 7) & 1]
        completing = list(filter(self._completes, named_ends))
        self.ending = self._cuts.union(completing) if completing else self._cuts
        return mask

    def _completes(self, token: int) -> bool:
        """Whether a grammar that names a stop token has it as its last."""
        trial = self._matcher.deep_copy()
        return trial.consume_token(token) and trial.is_accepting()


def _allow(mask: np.ndarray, tokens: np.ndarray) -> None:
    np.bitwise_or.at(mask, tokens >> 3, (1 << (tokens & 7)).astype(np.uint8))
