"""What the stand-in knows: which memory is on which GPU, each thread's state, and what has happened."""

import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

HOST = -1  # where a GPU's index is expected
_ROOT = str(Path(__file__).parents[3])


class Thread(threading.local):
    device = 0  # the current one
    graph = None  # that is being captured
    place = HOST  # of the latest operation, which is where torch's own temporaries belong
    asked = None  # the place that the running call's `device=` names


class Machine:
    is_installed = False
    memory = 8 * 2**30  # of each GPU

    def reset(self):
        self.allocated, self.reserved, self.peak = Counter(), Counter(), Counter()
        self.name = "a stand-in"
        self.capability = (9, 0)
        self.graphs = []  # weak references
        self.capture = None  # the graph that any thread is capturing
        self.communicators = set()  # NCCL's: a group's name, and the peer if it serves only two ranks
        self.collective = None  # an event that is set when the one in progress ends
        self._arriving = []
        self._logs = []

    @property
    def visible(self):
        """The names of the GPUs that this process sees."""
        names = os.environ.get("STAND_IN_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
        return names.split(",") if names else []

    @contextmanager
    def log(self):
        """A list of what happens meanwhile: pairs of a kind and the line of ours that caused it."""
        self._logs.append(events := [])
        try:
            yield events
        finally:
            self._logs.pop()

    def note(self, kind):
        if self.capture not in (None, thread.graph) and kind in ("launch", "replay"):
            raise RuntimeError(f"a {kind} while another thread captures a graph")
        for events in self._logs:
            events.append((kind, _caller()))

    def wait(self, reason):
        """The host waits for the device."""
        if thread.graph is not None:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({reason})")
        self.note("wait")
        while self._arriving:
            target, values = self._arriving.pop(0)
            with unwatched(), torch.inference_mode():
                target.copy_(values)

    def deliver_later(self, target):
        """An asynchronous copy to the host has nothing to show before the next wait."""
        self._arriving.append((target, target.clone()))
        spoil(target)


machine, thread = Machine(), Thread()
machine.reset()


class Block:
    """The GPU memory of a storage, which refers to it. As in torch, what is freed stays reserved."""

    def __init__(self, gpu, size):
        if gpu >= len(machine.visible):
            raise RuntimeError(f"CUDA error: invalid device ordinal {gpu}")
        self.gpu, self.size, self._allocated = gpu, 0, machine.allocated
        self.resize(size)

    def resize(self, size):
        total = self._allocated[self.gpu] + size - self.size
        if total > machine.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self._allocated[self.gpu], self.size = total, size
        for highest in machine.reserved, machine.peak:
            highest[self.gpu] = max(highest[self.gpu], total)

    def __del__(self):
        if hasattr(self, "size"):
            self._allocated[self.gpu] -= self.size


def storage_of(tensor):
    """None for the kinds of tensor that have none."""
    while hasattr(tensor, "__tensor_flatten__"):  # such as a DTensor
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def place_of(tensor):
    block = getattr(storage_of(tensor), "block", None)
    return HOST if block is None else block.gpu


def put(tensor, place):
    """Declare that a new tensor's memory is at `place`."""
    storage = storage_of(tensor)
    if place == HOST or storage is None or storage.device.type == "meta":
        return tensor
    if not hasattr(storage, "block"):
        storage.block = Block(place, storage.nbytes())
    elif storage.block.size != storage.nbytes():
        storage.block.resize(storage.nbytes())
    return tensor


def place_named(device):
    if isinstance(device, int):
        return device
    device = torch.device(device)
    if device.type != "cuda":
        return HOST
    return thread.device if device.index is None else device.index


def spoil(tensor):
    """Fill memory that nothing has written with values that cannot pass for results."""
    if tensor.is_floating_point():
        tensor.fill_(torch.nan)
    elif tensor.dtype in (torch.int32, torch.int64):
        tensor.fill_(-(2**30))


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


@contextmanager
def unwatched():
    """Here all tensors are what they really are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _caller():
    frame = sys._getframe()
    while frame:
        name = frame.f_code.co_filename
        if name.startswith(_ROOT) and "/stand_in/" not in name and "site-packages" not in name:
            return f"{name[len(_ROOT) + 1 :]}:{frame.f_lineno}"
        frame = frame.f_back
    return "?"
