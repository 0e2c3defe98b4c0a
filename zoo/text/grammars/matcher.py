"""Following one output through its grammar, and saying which tokens may come next."""

from collections.abc import Iterable, Sequence

import numpy as np

from zoo.text.grammars.token_table import TokenTable


class Matcher:
    """One output's place in a grammar. It never raises, but has an `error` once something is wrong.

    `stop_ids` are all of the request's stop tokens. Any of them may be drawn once the grammar is complete.
    `caller_stop_ids` are those that the caller gave, which end the output wherever the grammar allows them.
    """

    def __init__(
        self, table: TokenTable, grammar: str, stop_ids: Sequence[int], caller_stop_ids: Sequence[int] = ()
    ) -> None:
        self._table = table
        self._matcher = table.compile(grammar).result().deep_copy()
        self._stop_ids = frozenset(stop_ids)
        self._caller_stop_ids = frozenset(caller_stop_ids)
        self._special_stop_ids = [token for token in stop_ids if table.is_special(token)]
        self._aliased_ids = np.array(list(table.aliases), np.int64)
        self._stop_mask = np.zeros(len(table.pieces) // 8, np.uint8)
        _set_bits(self._stop_mask, np.array(stop_ids, np.int64))
        # The tokens that would end the output now. Any other stop token is text that the grammar needs.
        self.ending: frozenset[int] = frozenset()

    @property
    def error(self) -> str:
        """The first line of llguidance's error, or "" if there is none."""
        return self._matcher.get_error().partition("\n")[0]

    def consume(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            alias = self._table.aliases.get(token)
            if token in self.ending:
                self._matcher.consume_token(self._table.end_id)
            elif alias is not None and self._matcher.validate_tokens([alias]):
                self._matcher.consume_token(alias)
            else:
                self._matcher.consume_token(token)

    def mask(self) -> np.ndarray:
        """A bit for each token, which is set if that token may come next. It also updates `ending`."""
        mask_with_aliases = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask_bytes = len(self._stop_mask)
        if self._matcher.is_error():  # the request fails, whichever token it draws
            return np.full(mask_bytes, 0xFF, np.uint8)

        # A token is allowed if the grammar takes it as text, or under its alias.
        mask = mask_with_aliases[:mask_bytes].copy()
        alias_bits = np.unpackbits(
            mask_with_aliases[mask_bytes:], count=len(self._aliased_ids), bitorder="little"
        )
        _set_bits(mask, self._aliased_ids[alias_bits.view(bool)])

        if self._matcher.is_accepting():
            self.ending = self._stop_ids
            return mask | self._stop_mask
        self.ending = self._caller_stop_ids
        for token in self._special_stop_ids:
            if _has_bit(mask, token) and self._completes_grammar(token):
                self.ending |= {token}
        return mask

    def _completes_grammar(self, token: int) -> bool:
        """Whether a grammar that names this stop token has it as its last."""
        trial = self._matcher.deep_copy()
        return trial.consume_token(token) and trial.is_accepting()


def _set_bits(mask: np.ndarray, tokens: np.ndarray) -> None:
    bits = (1 << (tokens & 7)).astype(np.uint8)
    np.bitwise_or.at(mask, tokens >> 3, bits)


def _has_bit(mask: np.ndarray, token: int) -> bool:
    return bool(mask[token >> 3] & (1 << (token & 7)))
