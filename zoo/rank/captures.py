"""Making a rank's cache, and on a GPU the graphs that read it."""

from contextlib import suppress

from parallel.communicator import Refusal
from zoo.engine.speculation.model import ModelDrafter
from zoo.kernels.capture_lock import working_on
from zoo.rank.runtime import Runtime


def prepare_engine(runtime: Runtime) -> None:
    """Bring the weights up to date, and size the cache. Every rank must ask at once."""
    with working_on(runtime.mesh.device):
        runtime.serving()
        runtime.fit_cache()


def capture_steps(runtime: Runtime) -> bool:
    """Make a GPU's cache, and capture every decode step that it lacks. Every rank must ask at once.

    Returns whether that is settled. It is not while the program's own hooks or blocks are in the network.
    """
    assert runtime.engine is not None
    prepare_engine(runtime)
    runner = runtime.engine.runner
    runner.capture_steps(adapters=bool(runtime.adapter_slots))
    if isinstance(runner.drafter, ModelDrafter):
        runner.drafter.runner.capture_steps(given_states=runner.drafter.takes_states)
    return runner.graphs.enabled


def renew_steps(runtime: Runtime) -> None:
    """For a change to what the captured steps read, such as the adapters. Every rank must ask at once."""
    if runtime.engine is None:
        return
    runner = runtime.engine.runner
    runner.graphs.steps.clear()
    if runtime.options.on_gpu and runner.storage.slots is not None:
        with suppress(Refusal):  # the change itself has been made; the next generation gives the cause
            capture_steps(runtime)
