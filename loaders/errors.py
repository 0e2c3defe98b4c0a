"""The error that every reader of a checkpoint raises, and a helper to word it."""

from collections.abc import Iterable


class CheckpointError(OSError, ValueError):
    """A checkpoint's files are damaged, or do not hold what its config describes."""


def listing(names: Iterable[str], most: int = 8) -> str:
    """Join names for a message. Those after the first `most` are only counted."""
    names = list(names)
    shown = ", ".join(names[:most])
    if len(names) <= most:
        return shown
    return f"{shown} and {len(names) - most} more"
