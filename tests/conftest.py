import contextlib
import gc
import os
import sys
from importlib.metadata import version

import hypothesis
import pytest
import torch
from packaging.version import Version

import zoo
from parallel.launch import Workers
from tests.support.gpus import gpu_pools, gpus, stand_in  # noqa: F401

# Container images often turn the bytecode cache off. Each new interpreter would then compile torch again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# Imported once before the ranks fork, but not where the import might start CUDA, which no fork survives.
PRELOAD = ["zoo.rank.models", *([] if torch.cuda.is_available() else ["torch.distributed.pipelining"])]
FOLLOWED_TRANSFORMERS = (5, 27)  # the release whose families zoo follows


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "after_quick" in marks and marks.isdisjoint(["slow", "gpu"]):
            item.add_marker("slow")
            item.add_marker("ci")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that transformers has imported


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks, below the summary


def _unless_the_family_is_newer():
    """An older transformers has no reference for the newer families. In others, an unknown one is a fault."""
    try:
        return (yield)
    except ValueError as error:
        is_older = Version(version("transformers")).release < FOLLOWED_TRANSFORMERS
        if not (is_older and str(error).startswith("Unrecognized model identifier")):
            raise
        pytest.skip(f"this transformers lacks the family: {str(error).partition('.')[0]}")


pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(_unless_the_family_is_newer)


def _nothing(rank):
    pass


@pytest.fixture(scope="session")
def workers():
    """Gives workers of a size. They serve the whole run, since starting them costs more than most tests."""
    pools = {}

    def of_size(size):
        if size in pools:
            try:
                pools[size].call(_nothing)
            except RuntimeError:  # an earlier test failed in them
                del pools[size]
        if size not in pools:
            pools[size] = Workers(size, preload=PRELOAD)
        return pools[size]

    yield of_size
    for pool in pools.values():
        pool.close()


@pytest.fixture
def load(workers):
    """`zoo.load` on the CPU and on the shared workers. The model is closed after the test."""
    zoo_load = zoo.load  # a test may put this fixture in its place
    with contextlib.ExitStack() as models:

        def load(arch, tp=1, pp=1, **options):
            size = tp * pp * options.get("dp", 1) * options.get("cp", 1)
            pool = workers(size) if size > 1 else None
            return models.enter_context(zoo_load(arch, tp, pp, _workers=pool, **{"device": "cpu"} | options))

        yield load
