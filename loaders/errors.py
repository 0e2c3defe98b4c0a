"""The error that every reader of a checkpoint raises."""


class CheckpointError(OSError, ValueError):
    """A checkpoint's files are damaged, or do not hold what its config describes."""
