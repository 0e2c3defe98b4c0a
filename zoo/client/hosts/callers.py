"""Keeps the programs of launched ranks in step while they prepare a load."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from loaders.errors import CheckpointError
from parallel.launch import Ranks
from parallel.mesh import Layout
from zoo.rank import callers as on_ranks
from zoo.rank.callers import Own

T = TypeVar("T")


class _Report(NamedTuple):
    sender: str
    failure: str | None
    step: str  # the name of the function that is to combine the messages
    message: Any


class Callers:
    """The programs of all launched ranks. Each of them must call the methods, in the same order."""

    def __init__(self, ranks: Ranks, layout: Layout) -> None:
        assert ranks.local is not None
        self.rank = ranks.local.index
        self.size = ranks.size
        self.name = f"rank {self.rank} on {socket.gethostname()}"  # for messages
        self._ranks = ranks
        self._layout = layout
        self._has_failed = False  # whether all programs know of a failure

    def pool(self, message: Any, combine: Callable[[dict[str, Any]], T]) -> T:
        """Give each program rank 0's `combine` of all messages, which it gets by their senders' names.

        Messages and results are plain data. An error from `combine` is raised in every program.
        """
        return self._exchange(None, message, combine)

    def run(self, work: Callable[[], object]) -> None:
        """Do each program's long `work`. If one fails, the others stop waiting for their own at once.

        It must come straight after a `pool`, which shows that no program has failed so far.
        """
        own_errors = []

        def noting_errors() -> None:
            try:
                work()
            except Exception as error:
                own_errors.append(error)
                raise

        try:
            self._ranks.call(on_ranks.run, Own(noting_errors))
        except RuntimeError:
            if own_errors:
                raise own_errors[0] from own_errors[0].__cause__
            raise

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises in one program, the others raise its message at their next exchange."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                with suppress(Exception):  # this program's own error says more than any from the exchange
                    self._exchange(f"{self.name} could not load the model: {error}", None, _nothing)
            raise
        self.pool(None, _nothing)

    def _exchange(self, failure: str | None, message: Any, combine: Callable[[dict[str, Any]], T]) -> T:
        report = Own(_Report(self.name, failure, combine.__name__, message))
        failure, result = self._ranks.call(
            on_ranks.pool, self._layout, report, Own(partial(_outcome, combine))
        )
        if failure is not None:
            self._has_failed = True
            raise CheckpointError(failure)
        return result


def _outcome(combine: Callable[[dict[str, Any]], Any], reports: list[_Report]) -> tuple[str | None, Any]:
    """The first failure among the ranks' reports, or else what their messages combine to."""
    for report in reports:
        if report.failure is not None:
            return report.failure, None
    for report in reports:
        if report.step != reports[0].step:
            return f"{reports[0].sender} and {report.sender} called zoo.load with different options", None
    try:
        return None, combine({report.sender: report.message for report in reports})
    except CheckpointError as error:
        return str(error), None


def _nothing(messages: dict[str, Any]) -> None:
    pass
