"""Compiles a constraint before its request reaches the engine, where every step would wait for it."""

import threading
import time
from weakref import WeakKeyDictionary

from zoo.client.client import Client
from zoo.engine.sampling.params import Grammar
from zoo.rank import generation
from zoo.text.grammars.constraint import Constraint
from zoo.text.grammars.token_table import TokenTable
from zoo.text.tokenization.tokenizer import Tokenizer

# A step may wait this long for a grammar, since asking the ranks whether it is compiled would cost more.
_BRIEF_SECONDS = 0.02
_POLLS_IN_A_COMPILATION = 4


class Grammars:
    def __init__(self, client: Client, vocabulary: int) -> None:
        self.sent_tables: set[str] = set()  # the keys of the token tables that the ranks have
        self._client = client
        self._vocabulary = vocabulary
        self._by_tokenizer: WeakKeyDictionary[Tokenizer, TokenTable] = WeakKeyDictionary()
        self._by_key: dict[str, TokenTable] = {}
        self._lock = threading.Lock()

    def prepare(self, tokenizer: Tokenizer, constraint: Constraint) -> TokenTable:
        """Refuses a constraint that cannot be used. Returns the table that it was compiled for."""
        table = self._table(tokenizer)
        start = time.monotonic()
        table.check(constraint)
        seconds = time.monotonic() - start
        if table.key not in self.sent_tables:
            self._client.call(generation.add_token_table, table)
            self.sent_tables.add(table.key)
        # Workers must compile the grammar again. A lone rank shares this very table, and need not. Launched
        # ranks that all call cannot poll, since their calls must match, and they hold up no other requests.
        ranks = self._client.ranks
        if seconds > _BRIEF_SECONDS and ranks.size > 1 and not ranks.has_other_callers:
            grammar = Grammar(table.key, constraint.grammar)
            while not self._client.call(generation.is_compiled, grammar):
                time.sleep(seconds / _POLLS_IN_A_COMPILATION)
        return table

    def _table(self, tokenizer: Tokenizer) -> TokenTable:
        with self._lock:
            if tokenizer not in self._by_tokenizer:
                table = TokenTable.of(tokenizer, self._vocabulary)
                self._by_tokenizer[tokenizer] = self._by_key.setdefault(table.key, table)
            return self._by_tokenizer[tokenizer]
