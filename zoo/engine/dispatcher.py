"""Rank 0's work between steps: reading the caller's mail, dealing requests to replicas, and reporting."""

from dataclasses import dataclass, field
from queue import SimpleQueue

from parallel.launch import Rank
from zoo.engine.request import Abort, EngineRequest, Message, Pause, Report, Submit

_REPORT_SECONDS = 0.2  # between reports, while no caller waits for single tokens


@dataclass
class ReplicaWork:
    """What a replica does before its next report."""

    requests: list[EngineRequest] = field(default_factory=list)
    aborted: list[int] = field(default_factory=list)
    seconds: float | None = (
        None  # how long to go on after one step; None to finish what is in flight and return
    )


class Dispatcher:
    def __init__(self, rank: Rank, replicas: int) -> None:
        self.rank = rank
        self.replicas: dict[int, int] = {}  # of each unfinished request
        self._loads = [0] * replicas
        self._live: set[int] = set()
        self._paused = False
        self._setbacks = 0  # times that the cache was dropped since a token was last drawn

    def note_setback(self) -> None:
        if self.replicas:
            self._setbacks += 1

    def deal(self, mailbox: SimpleQueue[Message], first: bool) -> list[ReplicaWork]:
        """An inbox for each replica. A run's `first` has a step, or other calls could starve requests."""
        inboxes = [ReplicaWork() for _ in self._loads]
        while not mailbox.empty():
            match mailbox.get():
                case Submit(requests):
                    for request in requests:
                        inboxes[self._assign(request)].requests.append(request)
                case Abort(ids):
                    for known in filter(self.replicas.__contains__, ids):
                        inboxes[self._end(known)].aborted.append(known)
                case Pause(wanted):
                    self._paused = wanted
        # If the weights changed after every step, a prompt of several chunks would never get to its end.
        yielding = self._paused and not first and self._setbacks < 2
        if self.replicas and not yielding and not self.rank.interrupted():
            for inbox in inboxes:
                inbox.seconds = 0.0 if self._live or self._paused else _REPORT_SECONDS
        return inboxes

    def report(self, reports: list[Report]) -> None:
        for report in reports:
            for request in report.finished:
                self._end(request)
            if len(report.ids) or not self.replicas:
                self._setbacks = 0
        self.rank.notify(reports, to_all=True)

    def _assign(self, request: EngineRequest) -> int:
        self.replicas[request.id] = replica = self._loads.index(min(self._loads))
        self._loads[replica] += 1
        if request.live:
            self._live.add(request.id)
        return replica

    def _end(self, request: int) -> int:
        replica = self.replicas.pop(request)
        self._loads[replica] -= 1
        self._live.discard(request)
        return replica
