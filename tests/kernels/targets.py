"""Where a kernel test runs: on the torch passes, in Triton's interpreter, or on a GPU or its stand-in."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, wraps
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

# The largest error, as a share of the largest expected value: a few roundings of the type.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Target:
    place: str
    dtype: torch.dtype

    @property
    def device(self):
        return "cuda" if self.place in ("gpu", "stand-in") else "cpu"

    def randn(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def ints(self, values, dtype=torch.int32):
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def assert_close(self, actual, expected):
        bound = TOLERANCE[self.dtype] * max(float(expected.detach().abs().max()), 1e-3)
        torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=bound)

    def assert_same_function(self, function, reference, *inputs):
        """Compare the result and every gradient with those of `reference` in float32."""
        inputs = [x.detach().requires_grad_() for x in inputs]
        wide = [x.detach().float().requires_grad_() for x in inputs]
        before = [x.detach().clone() for x in inputs]
        actual, expected = function(*inputs), reference(*wide)
        self.assert_close(actual, expected)
        grad = self.randn(*actual.shape, dtype=actual.dtype)
        grads = torch.autograd.grad(actual, inputs, grad), torch.autograd.grad(expected, wide, grad.float())
        for pair in zip(*grads, strict=True):
            self.assert_close(*pair)
        assert all(map(torch.equal, inputs, before))
        return actual


def _targets(place, *dtypes, marks=()):
    return [pytest.param(Target(place, getattr(torch, d)), id=f"{place}-{d}", marks=marks) for d in dtypes]


TORCH = _targets("torch", "float32", "bfloat16")
# Each type compiles every kernel again, so a GPU runs most tests in bfloat16 alone.
GPU = _targets("gpu", "bfloat16", marks=pytest.mark.gpu)
OTHER_GPU_TYPES = _targets("gpu", "float32", "float16", marks=pytest.mark.gpu)
HOPPER = _targets("interpreter", "float16")  # with an H100's tiles, and stand-ins for torch's kernels
STAND_IN = _targets("stand-in", "bfloat16")  # interpreted too, and taught this type
SLOW_STAND_IN = _targets("stand-in", "bfloat16", marks=pytest.mark.slow)
TRITON = _targets("interpreter", "float32") + HOPPER + SLOW_STAND_IN + GPU
# For tests that take the interpreter long: its second type is left to the slow tests.
TRITON_LONG = (
    _targets("interpreter", "float32") + _targets("interpreter", "float16", marks=pytest.mark.slow) + GPU
)


def on(targets):
    """Run a test with each of `targets` as its argument `target`."""

    def decorate(test):
        @pytest.mark.parametrize("target", targets)
        @wraps(test)
        def run(**arguments):
            if arguments["target"].place == "interpreter" and multiprocessing.parent_process() is None:
                _interpreter().submit(run, **arguments).result()
            else:
                torch.manual_seed(0)
                with _surroundings(arguments["target"]), unchecked():
                    test(**arguments)

        return run

    return decorate


@contextmanager
def unchecked():
    """A kernel that failed its check on first use would leave torch to be compared with itself."""
    with patch("zoo.kernels.gpu.triton_fault", lambda *_: ""):
        yield


def _surroundings(target):
    # These import Triton, which the interpreter's process must not do before `_interpret`.
    from tests.kernels.vendor_support import as_hopper
    from tests.support import stand_in

    if target.place == "stand-in":
        return stand_in.installed(interpret=True)
    return as_hopper() if target == Target("interpreter", torch.float16) else nullcontext()


@cache
def _interpreter():
    """A process of its own, because Triton chooses between compiling and interpreting as it is imported."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_interpret)


def _interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    import_module("zoo.kernels.backend").of = lambda _: import_module("zoo.kernels.triton")
    # The interpreter would patch the language again at each call of a helper, which takes most of its time.
    interpreter = import_module("triton.runtime.interpreter")
    globals().update(tl=import_module("triton.language"), core=import_module("triton.language.core"))
    interpreter._patch_lang(_interpret)  # it patches the modules among a function's globals
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    interpreter.InterpreterBuilder.create_dot = import_module(
        "tests.support.stand_in.interpreted"
    ).uniform_dot
