"""A request on its way through the scheduler, and the queue in which it waits."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from zoo.core.batch import PAGE
from zoo.engine.request import EngineRequest

NO_SLOT = -1
# The first calls' sequences may wait for a prefix that is being computed, so this many calls are considered.
_CALLS_CONSIDERED = 8


class Snapshot(NamedTuple):
    """A copy of a sequence's recurrent state from before the token at `position`."""

    position: int
    spare: int  # which of the spare state slots holds it


class Sequence:
    def __init__(self, request: EngineRequest) -> None:
        self.request = request
        self.prompt = request.prompt
        self.slot = NO_SLOT
        # While the sequence has a slot this is the slot's whole row, of which `num_known` tokens are valid.
        self.tokens = np.array(request.prompt.ids, np.int32)
        self._page_hashes = [request.prompt.salt]  # the salt, and then the hash of each page so far

        # `PageManager` keeps these.
        self.page_tables: list[list[int]] = []  # one for each group of tokens
        self.dropped_pages: list[int] = []  # for each table, how many of its first pages were given back
        self.published_pages = 0  # how many of its first pages were offered to the prefix cache
        self.image_pages: list[int] = []

        # These matter only in a model with recurrent state.
        self.snapshot_positions: set[int] = set()  # where a chunk is to end, so that a snapshot can be taken
        self.snapshot: Snapshot | None = None  # its latest, until that is published
        self.backup: int | None = None  # the spare state slot that has its state from before its drafts

    @property
    def has_slot(self) -> bool:
        return self.slot != NO_SLOT

    def page_hash(self, page_index: int) -> bytes:
        """A hash of everything that the state at the end of one of its full pages depends on."""
        hashes = self._page_hashes
        while len(hashes) <= page_index + 1:
            start = (len(hashes) - 1) * PAGE
            token_bytes = self.tokens[start : start + PAGE].tobytes()
            hashes.append(hashlib.blake2b(hashes[-1] + token_bytes, digest_size=20).digest())
        return hashes[page_index + 1]


class WaitingSequences:
    """Calls take turns, so that a large one holds up no other. Within a call the oldest sequence is first."""

    def __init__(self) -> None:
        self._queues: OrderedDict[int, OrderedDict[Sequence, None]] = OrderedDict()  # by call

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, sequence: Sequence, at_front: bool = False) -> None:
        call = sequence.request.call_id
        queue = self._queues.setdefault(call, OrderedDict())
        queue[sequence] = None
        if at_front:
            queue.move_to_end(sequence, last=False)
            self._queues.move_to_end(call, last=False)

    def remove(self, sequence: Sequence) -> None:
        """Take the sequence out, which ends its call's turn."""
        call = sequence.request.call_id
        del self._queues[call][sequence]
        if self._queues[call]:
            self._queues.move_to_end(call)
        else:
            del self._queues[call]

    def heads(self) -> Iterator[Sequence]:
        """The next sequence of each of the first few calls."""
        for queue in islice(self._queues.values(), _CALLS_CONSIDERED):
            yield next(iter(queue))
