"""The log of what each step of a run measured."""

import itertools
import json
import math
import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

LOG_FILE = "losses.jsonl"


class RunLog:
    """Appends each step to a folder's losses.jsonl, and to TensorBoard's files if that is installed."""

    def __init__(self, folder: Path, steps_done: int) -> None:
        self._path = folder / LOG_FILE
        self._path.touch()
        self._tensorboard: Any = None
        if find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1)

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        entry: dict[str, float | None] = {"step": step}
        for name, value in metrics.items():
            entry[name] = value if math.isfinite(value) else None  # JSON has no NaN or infinity
        with self._path.open("a") as file:
            print(json.dumps(entry), file=file)
        if self._tensorboard:
            for name, value in metrics.items():
                self._tensorboard.add_scalar(name, value, step)
            self._tensorboard.flush()

    def sync(self) -> None:
        """Call this before a save, so that even a loss of power leaves the log of every saved step."""
        with self._path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()


def truncate_log(folder: Path, steps_done: int) -> None:
    """Drop the log's later steps, which an interrupted run took after its last save and will take again."""
    path = folder / LOG_FILE
    if path.exists():
        with path.open("r+b") as file:
            kept_lines = itertools.islice(file, steps_done)
            file.truncate(sum(map(len, kept_lines)))
