"""An H100 that does no work: `torch.cuda`, and Triton kernels that are never launched."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from triton.runtime import KernelInterface

from benchmarks.simulation.tensors import GPU
from zoo.kernels.triton import attention_tiles, hardware


class _Idle:
    """A stream or an event. All work is done at once, so there is nothing to order."""

    device = GPU

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def query(self) -> bool:
        return True

    def record_event(self, event: Any = None) -> "_Idle":
        return _Idle()

    def wait(self, other: Any = None) -> None:
        pass

    record = synchronize = wait_event = wait_stream = wait


@contextmanager
def simulated_gpu() -> Iterator[None]:
    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "current_device": lambda: GPU.index,
        "get_device_capability": lambda device=None: (9, 0),
        "get_rng_state": lambda device=None: torch.empty(0),
        "set_rng_state": lambda state, device=None: None,
        "synchronize": lambda device=None: None,
        **dict.fromkeys(("device", "device_of", "stream"), nullcontext),
        **dict.fromkeys(("Event", "Stream", "current_stream"), _Idle),
    }
    patches = [
        patch.multiple(torch.cuda, **cuda),
        patch.multiple(
            torch.accelerator, current_accelerator=lambda check_available=False: None, current_stream=_Idle
        ),
        patch("zoo.kernels.gpu.triton_fault", _no_fault),
        patch("zoo.rank.kernels.triton_fault", _no_fault),
        patch.object(KernelInterface, "__getitem__", lambda kernel, grid: _skip_launch),
    ]
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        # These caches would take the simulated GPU for a real one, or a real one for it.
        for by_device in hardware.generation, attention_tiles._slopes:
            by_device.cache_clear()
            stack.callback(by_device.cache_clear)
        yield


def _no_fault(device: torch.device, dtype: torch.dtype, exact: bool) -> str:
    return ""


def _skip_launch(*args: Any, **options: Any) -> None:
    """A kernel allocates nothing. The Python around it has made its results and its scratch space."""
