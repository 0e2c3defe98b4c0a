"""Ranks that are threads, so that groups of any size cost little, and their messages can be counted."""

import pickle
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from parallel.communicator import Communicator
from parallel.transport import wire


class ThreadGroup(Communicator):
    """Has only messages. `sent` and `received` have the size in bytes of each."""

    def __init__(self, rank, size, queues):
        super().__init__(rank, size)
        self.sent = []
        self.received = []
        self._queues = queues

    def post(self, message, to):
        pickled = wire.dumps(message)
        self.sent.append(len(pickled))
        self._queues[self.rank, to].put(pickled)

    def fetch(self, source):
        pickled = self._queues[source, self.rank].get(timeout=20)
        self.received.append(len(pickled))
        return pickle.loads(pickled)


def on_threads(size, function):
    """Run `function(group)` as each of `size` ranks. Returns the ranks' results and their groups."""
    queues = defaultdict(SimpleQueue)
    groups = [ThreadGroup(rank, size, queues) for rank in range(size)]
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(function, groups)), groups
