"""CUDA graphs that share one memory pool."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor

from zoo.kernels.capture_lock import CAPTURE_LOCK


class Replay:
    def __init__(self, graph: torch.cuda.CUDAGraph, result: Tensor) -> None:
        self.graph = graph
        self.result: Tensor | None = result

    def __call__(self) -> Tensor:
        if self.result is None:
            raise RuntimeError("this step's graph has been released")
        with torch.cuda.device(self.result.device):
            self.graph.replay()
        return self.result

    def release(self) -> None:
        self.result = None  # it lies in the pool
        self.graph.reset()


class Graphs:
    def __init__(self) -> None:
        # A memory pool ends with its last graph, so it is found through those that live.
        self._replays: WeakSet[Replay] = WeakSet()
        self._stream: torch.cuda.Stream | None = None

    def capture(self, step: Callable[[], Tensor]) -> Replay:
        with CAPTURE_LOCK.working():
            return self._capture(step)

    def _capture(self, step: Callable[[], Tensor]) -> Replay:
        if self._stream is None:
            self._stream = torch.cuda.Stream(step().device)
        stream = self._stream
        sibling = next(iter(self._replays), None)
        pool = None if sibling is None else sibling.graph.pool()
        with torch.cuda.device(stream.device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()  # a capture forbids compiling kernels, and making cuBLAS's workspace for this stream
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog asks about its events meanwhile, which the default mode would forbid.
            recording = torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
            with CAPTURE_LOCK.capturing(), _no_collection(), recording:
                result = step()
        self._replays.add(replay := Replay(graph, result))
        return replay

    def release(self) -> None:
        while self._replays:
            self._replays.pop().release()


@contextmanager
def _no_collection() -> Iterator[None]:
    """A collection could destroy an old graph, which is not allowed during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
