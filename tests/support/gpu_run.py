"""The pytest plugin of `scripts/gpu`: for a bare host, a short loan of it, and a run that may be cut off."""

import argparse
import os
import re
import sys
import time
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest

_SECONDS = 540  # after which no test starts on a GPU
_OUT_OF_TIME = "the run is out of time"
_MOST_PROCESSES = 8
_HUGE = ("2_to_the_31", "real_sizes")  # in the names of tests that need much of a real GPU

if not find_spec("hypothesis"):
    # Modules of tests import it, though no test on a GPU is a property test.
    sys.modules["hypothesis"] = absent = MagicMock(HealthCheck=[], __version__="0", __version_info__=(0,))
    absent.__spec__ = ModuleSpec("hypothesis", None)
    absent.given.return_value = pytest.mark.skip(reason="needs hypothesis")
    absent.settings.return_value = absent.example.return_value = lambda test: test
    sys.modules["hypothesis.strategies"] = absent.strategies


def _share(text):
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N with K from 1 to N")
    return int(match[1]), int(match[2])


def pytest_addoption(parser, pluginmanager):
    parser.addoption(
        "--share", type=_share, default=(1, 1), help="K/N: the Kth of N equal parts of the tests"
    )
    parser.addoption("--seconds", type=float, help=f"after which no test starts; {_SECONDS} on a GPU")
    parser.addoption("--spread", action="store_true", help="over several processes, if xdist is installed")
    parser.addoption("--interpreted-stand-in", action="store_true", help="give every test the stand-in")
    if not find_spec("pytest_timeout"):
        parser.addini("timeout", "of pytest-timeout")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """Triton compiles on one core, and most of a first run is spent there."""
    processes = min(len(os.sched_getaffinity(0)) // 2, _MOST_PROCESSES)
    unset = getattr(config.option, "numprocesses", 0) is None and not hasattr(config, "workerinput")
    if config.option.spread and unset and processes > 1:
        config.option.numprocesses, config.option.dist = processes, "loadgroup"
        os.environ.setdefault("OMP_NUM_THREADS", "2")
    return (yield)


def pytest_configure(config):
    config.pluginmanager.register(_Progress(config))
    config.pluginmanager.register(_Share())
    if not find_spec("pytest_timeout"):
        config.addinivalue_line("markers", "timeout: of pytest-timeout")
    if config.option.seconds is not None:
        config.pluginmanager.register(_Deadline(config.option.seconds))
    elif config.option.markexpr == "gpu":
        config.pluginmanager.register(_Deadline(_SECONDS))
    # A model that fell back would pass its test without running one kernel of ours.
    config.addinivalue_line("filterwarnings", "error:zoo runs on plain torch, which is slower")


def pytest_sessionstart(session):
    import torch

    config = session.config
    if config.option.interpreted_stand_in:
        from tests.support.stand_in import installed

        scope = installed(interpret=True)
        scope.__enter__()
        config.add_cleanup(lambda: scope.__exit__(None, None, None))
    if config.option.markexpr == "gpu" and not config.option.collectonly and not torch.cuda.is_available():
        pytest.exit("torch finds no CUDA GPU; --stand-in runs this part without one", 2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if any(words in item.name for words in _HUGE):
            if config.option.interpreted_stand_in:
                item.add_marker(pytest.mark.skip(reason="too large for the stand-in"))
            elif config.pluginmanager.hasplugin("xdist"):
                item.add_marker(pytest.mark.xdist_group("huge"))  # one at a time


def pytest_runtest_teardown(item):
    if any(words in item.name for words in _HUGE):
        sys.modules["torch"].cuda.empty_cache()  # for the other processes


class _Share:
    """Keeps one run of neighbouring tests, which are likely to need the same compiled kernels."""

    @pytest.hookimpl(trylast=True)  # after -m and -k have chosen
    def pytest_collection_modifyitems(self, config, items):
        number, count = config.option.share
        start = len(items) * (number - 1) // count
        stop = len(items) * number // count
        config.hook.pytest_deselected(items=items[:start] + items[stop:])
        items[:] = items[start:stop]


class _Deadline:
    """Skips the tests that would start late, and fails the run. `pytest.exit` would crash an xdist worker."""

    def __init__(self, seconds):
        self._seconds = seconds
        self._start = time.monotonic()
        self._late = 0

    @pytest.hookimpl(tryfirst=True)  # before any fixture is made
    def pytest_runtest_setup(self):
        if time.monotonic() - self._start >= self._seconds:
            pytest.skip(_OUT_OF_TIME)

    def pytest_runtest_logreport(self, report):
        if report.skipped and _OUT_OF_TIME in str(report.longrepr):
            self._late += 1

    def pytest_sessionfinish(self, session):
        if self._late and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self._late:
            terminalreporter.write_line(
                f"FAILED: {self._late} tests did not start within {self._seconds:g} s; "
                "run the part in shares, as with --share=1/2 and then --share=2/2"
            )


class _Progress:
    def __init__(self, config):
        self._config = config

    def pytest_runtest_logreport(self, report):
        """pytest would keep the cause until the end."""
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if report.failed and terminal and not hasattr(self._config, "workerinput"):
            terminal.write_line(f"\n{report.longreprtext[-6000:]}")
