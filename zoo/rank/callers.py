"""The calls through which the programs of launched ranks tell each other things that differ between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from parallel.launch import Rank
from parallel.mesh import Layout


@dataclass(frozen=True)
class Own:
    """An argument that each rank's program chooses for itself."""

    value: Any

    def fingerprint(self) -> None:
        """It plays no part when the ranks' calls are compared."""


def pool(rank: Rank, layout: Layout, message: Own, combine: Own) -> Any:
    """`combine` of the list of all ranks' messages. Only rank 0 runs it, and every caller gets its result."""
    messages = rank.mesh(layout, "cpu").world.gather_objects(message.value)
    return combine.value(messages) if messages else None


def run(rank: Rank, work: Own) -> None:
    """Call this rank's own function."""
    function: Callable[[], object] = work.value
    function()
