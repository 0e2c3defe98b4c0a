"""When a model on GPUs makes its cache and captures its decode steps.

No other thread may use a GPU during a capture, and the program cannot know when zoo's own threads run. So a
capture happens only within a call that the program makes and waits for.
"""

import threading
import warnings

from zoo.client.client import Client
from zoo.rank.captures import capture_steps

_thread = threading.local()


def never_capture_on_this_thread() -> None:
    """For zoo's own threads that submit requests, as a server's do."""
    _thread.is_background = True


class Captures:
    """Keeps track of whether the ranks have yet to capture their CUDA graphs."""

    def __init__(self, client: Client, has_gpus: bool) -> None:
        self._client = client
        self._has_gpus = has_gpus
        self._are_due = has_gpus

    def expire(self) -> None:
        """Note that the ranks may have lost their graphs."""
        self._are_due = self._has_gpus

    def ensure(self) -> None:
        """Have the ranks capture their graphs, if that is due. Called before the engine gets a request."""
        if not self._are_due:
            return
        if getattr(_thread, "is_background", False):
            warnings.warn(
                "the server decodes more slowly, because it has no CUDA graphs, as after release_cache(); "
                "call generate() once to capture them",
                RuntimeWarning,
                stacklevel=1,
            )
            return
        self._are_due = not self._client.call(capture_steps)
