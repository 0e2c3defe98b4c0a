"""A progress bar for long work."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_PATIENCE_SECONDS = 1.0


@contextmanager
def progress_bar(label: str, total: int | None, shown: bool | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the work done so far. The bar appears only once the work proves long.

    By default it is shown on a terminal and in a notebook.
    """
    if shown is None:
        shown = sys.stderr.isatty() or "ipykernel" in sys.modules
    started, bar = time.monotonic(), None

    def update(done: int) -> None:
        nonlocal bar
        if bar is None and shown and time.monotonic() - started > _PATIENCE_SECONDS:
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), redirect_stdout=False))
            bar.add_task(label, total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield update
        if bar is not None and total is not None:
            update(total)
