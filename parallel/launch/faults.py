"""The failures that end all ranks, and their messages."""

import traceback

# A rank may still be importing torch before its first heartbeat, so it has at least this long to start.
START_SECONDS = 120.0
# All ranks must raise a refusal together. Those that have not done so this long after the first never will.
REFUSAL_SECONDS = 10.0

_LOST_CONNECTION_WORDS = ("gloo", "nccl", "connection", "broken pipe")


class Fault(RuntimeError):
    """A rank raised, died or fell silent. `trace` is the rank's traceback, if it has one."""

    def __init__(self, cause: str, trace: str = "") -> None:
        super().__init__(cause)
        self.trace = trace
        if trace:
            self.add_note(trace)

    @classmethod
    def raised(cls, rank: int, error: BaseException) -> "Fault":
        trace = "".join(traceback.format_exception(error))
        return cls(f"rank {rank} raised {type(error).__name__}: {error}", trace)

    @classmethod
    def silent(cls, rank: int, seconds: float) -> "Fault":
        return cls(f"rank {rank} did not respond within the timeout of {seconds:g} s")

    @classmethod
    def stuck(cls, rank: int, seconds: float) -> "Fault":
        return cls(f"the GPU of rank {rank} waited for other ranks through the timeout of {seconds:g} s")

    @classmethod
    def absent(cls, rank: int) -> "Fault":
        return cls(f"rank {rank} has closed or exited, and takes no part in this call")

    @classmethod
    def refused_alone(cls, rank: int, error: BaseException) -> "Fault":
        return cls(f"rank {rank} refused a call that other ranks did not: {type(error).__name__}: {error}")

    @property
    def is_like_lost_connection(self) -> bool:
        """Whether the message reads like a lost connection, in which case another rank failed first."""
        message = str(self).lower()
        return any(word in message for word in _LOST_CONNECTION_WORDS)
