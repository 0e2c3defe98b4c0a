"""`torch.cuda`, for the stand-in. All work is done at once, so streams order nothing."""

import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.multiprocessing import reductions

from tests.support.stand_in.graphs import Graph, capturing
from tests.support.stand_in.machine import HOST, machine, place_named, place_of, put, thread, unwatched


def _index(device=None):
    index = thread.device if device is None else place_named(device)
    if not 0 <= index < len(machine.visible):
        raise RuntimeError(f"CUDA error: invalid device ordinal {device}")
    return index


class Event:
    def __init__(self, *args, **options):
        self._behind, self._time = None, None

    def record(self, stream=None):
        self._behind, self._time = machine.collective, time.perf_counter()

    def query(self):
        return self._behind is None or self._behind.is_set()

    def synchronize(self):
        machine.wait("an event")

    def wait(self, stream=None):
        pass

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class Stream:
    cuda_stream = 0

    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", _index(device))

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def synchronize(self):
        machine.wait("a stream")

    def wait_stream(self, stream):
        pass

    wait_event = wait_stream


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def _set_device(device):
    thread.device = _index(device)


@contextmanager
def _device(device):
    before = thread.device
    if device is not None and place_named(device) != HOST:
        _set_device(device)
    try:
        yield
    finally:
        thread.device = before


def _properties(device=None):
    return SimpleNamespace(
        name=machine.name,
        uuid=f"GPU-{machine.visible[_index(device)]}",
        total_memory=machine.memory,
        major=machine.capability[0],
        minor=machine.capability[1],
        multi_processor_count=4,
        shared_memory_per_block_optin=232448,
        L2_cache_size=50 * 2**20,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
    )


def _empty_cache():
    machine.reserved = machine.allocated.copy()


def _reset_peak(device=None):
    machine.peak[_index(device)] = machine.allocated[_index(device)]


def _share(tensor, reduce=reductions.reduce_tensor):
    """Another process gets the values, where a real one would map the memory."""
    if not tensor.is_cuda:
        return reduce(tensor)
    with unwatched():
        return _open, (tensor.clone(), place_of(tensor))


def _open(values, place):
    with unwatched():
        return put(values.clone(), place)


def install(patch):
    functions = {
        "is_available": lambda: bool(machine.visible),
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda *args, **options: True,
        "init": lambda: None,
        "device_count": lambda: len(machine.visible),
        "current_device": lambda: thread.device,
        "set_device": _set_device,
        "device": _device,
        "device_of": lambda tensor: _device(tensor.get_device()),
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties(device).name,
        "get_device_capability": lambda device=None: machine.capability,
        "mem_get_info": lambda device=None: (
            machine.memory - machine.reserved[_index(device)],
            machine.memory,
        ),
        "memory_allocated": lambda device=None: machine.allocated[_index(device)],
        "memory_reserved": lambda device=None: machine.reserved[_index(device)],
        "max_memory_allocated": lambda device=None: machine.peak[_index(device)],
        "reset_peak_memory_stats": _reset_peak,
        "empty_cache": _empty_cache,
        "synchronize": lambda device=None: machine.wait("the device"),
        "Event": Event,
        "Stream": Stream,
        "current_stream": Stream,
        "default_stream": Stream,
        "stream": lambda stream: nullcontext(),
        "CUDAGraph": Graph,
        "graph": capturing,
        "is_current_stream_capturing": lambda: thread.graph is not None,
        "default_generators": [torch.default_generator] * 8,
        "manual_seed_all": lambda seed: None,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    for name, function in functions.items():
        patch.setattr(torch.cuda, name, function)
    patch.setattr(torch, "Generator", Generator)
    patch.setattr(torch.accelerator, "current_accelerator", lambda *args, **options: None)
    patch.setattr(torch.accelerator, "current_stream", Stream)
    patch.setattr(reductions, "reduce_tensor", _share)
