"""A pytest plugin that counts the kernel variants that the GPU tests would compile. No GPU is needed.

    pytest -m gpu tests/kernels -p tests.kernels.dry_run

Tensors stay on the CPU and no kernel runs, so a failed assertion means nothing. Any other error is reported.
"""

from collections import Counter
from importlib import import_module

import pytest
import torch
from triton.runtime import JITFunction

from tests.kernels.compiling import driver_for
from tests.kernels.targets import Target
from tests.kernels.vendor_support import as_hopper

_NEEDS_THE_DEVICE = "2_to_the_31", "replays", "is_noticed"
_INDICES = {"_sort": ("order", "bounds"), "_select": ("experts",), "_localize": ("out",)}
variants = set()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not any(word in item.name for word in _NEEDS_THE_DEVICE)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with as_hopper(), driver_for(90), pytest.MonkeyPatch.context() as patches:
        patches.setattr(Target, "device", "cpu")
        patches.setattr("zoo.kernels.backend.of", lambda _: import_module("zoo.kernels.triton"))
        patches.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        patches.setattr(torch.testing, "assert_close", lambda *args, **options: None)
        patches.setattr(torch, "equal", _equal_unless_floats)
        patches.setattr(JITFunction, "run", _count)
        try:
            return (yield)
        except AssertionError:
            return None


def _equal_unless_floats(a, b):
    return a.is_floating_point() or bool((a == b).all())


def _count(kernel, *args, grid, warmup, **options):
    arguments, specialization, launch_options = kernel.device_caches["sm_90"][-1](*args, **options)
    variants.add((kernel.__name__, str(specialization), str(sorted(launch_options.items()))))
    for name in _INDICES.get(kernel.__name__, ()):
        arguments[name].zero_()


def pytest_terminal_summary(terminalreporter):
    by_kernel = Counter(name for name, *_ in variants).most_common()
    terminalreporter.write_line(
        f"{len(variants)} variants: {', '.join(f'{n} {name}' for name, n in by_kernel)}"
    )
