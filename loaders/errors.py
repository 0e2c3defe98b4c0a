"""The errors that the readers of a checkpoint raise, and a helper to word them."""

from collections.abc import Iterable


class CheckpointError(OSError, ValueError):
    """A checkpoint's files are damaged, or do not hold what its config describes."""


class HeldElsewhereError(CheckpointError):
    """A tensor lies in a shard that only another host has opened. That host makes any check of its values."""


def listing(names: Iterable[str], most: int = 8) -> str:
    """Join names for a message. Those after the first `most` are only counted."""
    names = list(names)
    shown = ", ".join(names[:most])
    if len(names) <= most:
        return shown
    return f"{shown} and {len(names) - most} more"
