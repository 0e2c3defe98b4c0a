"""The running sequences as arrays, so that a decode step needs no Python for each of them."""

import heapq
import itertools

import numpy as np

from zoo.engine.sequence import Sequence


class SequenceSlots:
    def __init__(self, count: int) -> None:
        self.owners: list[Sequence | None] = [None] * count
        self.free = list(range(count))
        # Tells a seat's present owner from the one that a step in flight was planned for. 0 is nobody.
        self.tickets = np.zeros(count, np.int64)
        self.requests = np.zeros(count, np.int64)
        self.known = np.zeros(count, np.int64)  # tokens of the prompt, and those that have come back
        self.computed = np.zeros(count, np.int64)  # tokens that are in the cache once the steps in flight end
        self.limits = np.zeros(count, np.int64)  # the length at which it ends
        self.decodes_to = np.zeros(count, np.int64)  # the position before which it decodes; 0 until it does
        self.tokens = np.zeros((count, 0), np.int32)
        # A bit for each token, so that a step costs the same however many stop tokens there are.
        # The last column stays empty, and stands for all higher ids.
        self._stop_bits = np.zeros((count, 1), np.uint8)
        self._tickets = itertools.count(1)

    def take(self, sequence: Sequence, computed: int) -> None:
        seat, request, known = heapq.heappop(self.free), sequence.request, len(sequence.tokens)
        self.make_room(known)
        self.tokens[seat, :known] = sequence.tokens
        self.owners[seat], sequence.seat, sequence.tokens = sequence, seat, self.tokens[seat]
        self.tickets[seat], self.requests[seat] = next(self._tickets), request.id
        self.known[seat], self.computed[seat] = known, computed
        self.limits[seat] = len(request.prompt.ids) + request.max_tokens
        self._set_stops(seat, np.array(request.stop_ids, np.int64))

    def are_stop_tokens(self, seats: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Whether each token is a stop token of its seat."""
        columns = np.minimum(ids >> 3, self._stop_bits.shape[1] - 1)
        return (self._stop_bits[seats, columns] >> (ids & 7) & 1).astype(bool)

    def leave(self, sequence: Sequence) -> None:
        seat = sequence.seat
        sequence.seat, sequence.tokens = -1, sequence.tokens[: self.known[seat]].copy()
        self.owners[seat] = None
        self.tickets[seat] = self.decodes_to[seat] = 0
        heapq.heappush(self.free, seat)

    def make_room(self, length: int) -> None:
        """Let any seat hold the token that is drawn after `length` others."""
        if length >= self.tokens.shape[1]:
            old, self.tokens = self.tokens, np.zeros((len(self.tokens), 2 * length), np.int32)
            for seat, owner in enumerate(self.owners):
                if owner is not None:
                    self.tokens[seat, : self.known[seat]] = old[seat, : self.known[seat]]
                    owner.tokens = self.tokens[seat]

    def ready(self, lookahead: bool) -> np.ndarray:
        """The seats that can decode now."""
        has_token = self.computed <= self.known if lookahead else self.computed < self.known
        return (has_token & (self.computed < self.decodes_to)).nonzero()[0]

    def _set_stops(self, seat: int, ids: np.ndarray) -> None:
        lacking = int(ids.max(initial=0)) // 8 + 2 - self._stop_bits.shape[1]
        if lacking > 0:
            self._stop_bits = np.pad(self._stop_bits, [(0, 0), (0, lacking)])
        is_stop = np.zeros(8 * self._stop_bits.shape[1], bool)
        is_stop[ids] = True
        self._stop_bits[seat] = np.packbits(is_stop, bitorder="little")
