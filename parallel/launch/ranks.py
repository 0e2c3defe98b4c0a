"""The two sides of a call: `Ranks`, which the caller holds, and `Rank`, which the called function gets.

This module imports torch only within functions, so that workers can be started before torch is imported.
"""

import gc
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self

from parallel.launch.background import Background
from parallel.resources import usable_cores

if TYPE_CHECKING:
    import torch

    from parallel.mesh import Layout, Mesh
    from parallel.transport.transport import Transport

# The caller's function for the notes that rank 0 sends with `Rank.notify` during a call.
OnNote = Callable[[Any], object]


def check_size_and_timeout(size: int, timeout: float) -> None:
    if size < 1:
        raise ValueError(f"the number of ranks must be at least 1, not {size}")
    if not 0 < timeout <= 1e6:
        raise ValueError(f"timeout must be above 0 and at most a million seconds, not {timeout}")


def launched_local_index(default: int) -> int:
    """The number that torchrun gave this process among those of its host."""
    return int(os.environ.get("LOCAL_RANK", default))


class Caller:
    """Rank 0's link to the program that made the call. The other ranks have this base, which does nothing."""

    def notify(self, payload: Any, to_all: bool = False) -> None:
        pass

    def interrupted(self) -> bool:
        return False


@dataclass(frozen=True)
class ByRank:
    """An argument of which each rank gets, and is sent, only its entry of `values`.

    Ranks that have the same object as their entry share its pickled form. All entries are pickled before any
    is sent, unless they are `streamed`. That spares memory, but one that cannot be pickled ends the workers.
    """

    values: Sequence[Any]
    streamed: bool = False


def calls_by_rank(function: Callable[..., Any], args: Sequence[Any], size: int) -> list[tuple[Any, ...]]:
    """The function and the arguments of each of `size` ranks. Ranks whose calls are alike get one object."""
    calls: dict[tuple[int, ...], tuple[Any, ...]] = {}
    all_arguments = [arguments_of(rank, args) for rank in range(size)]
    return [calls.setdefault(tuple(map(id, each)), (function, each)) for each in all_arguments]


def arguments_of(rank: int, args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(argument.values[rank] if isinstance(argument, ByRank) else argument for argument in args)


class Resident:
    """A value in `Rank.state` that holds GPU resources, and must free them before the rank's groups end."""

    def release_graphs(self) -> None:
        """Drop all CUDA graphs. This may be called from any thread, even during a call."""

    def close(self) -> None:
        pass


class Rank:
    """The first argument of a function that runs on the ranks. `state` lasts from one call to the next."""

    def __init__(
        self, transport: "Transport | None" = None, local_index: int = 0, core_share: int | None = None
    ) -> None:
        """`transport` is None for a lone rank. `local_index` counts among the processes of this host.

        `core_share` is this rank's number of threads, if that is an equal share of the cores and not the
        user's own choice.
        """
        self.index = 0 if transport is None else transport.rank
        self.size = 1 if transport is None else transport.size
        self.state: dict[Any, Any] = {}
        self.caller = Caller()
        self.background = Background(transport)
        self.gpu: torch.device | None = None  # the GPU of the latest mesh that was asked for on one
        self.program_gpu_index = 0  # on a launched rank, the current GPU of the thread that made the call
        self._local_index = local_index
        self._core_share = core_share
        self._thread_count = core_share  # the last that this object chose
        self._transport = transport
        self._message_queues: dict[Any, SimpleQueue[Any]] = {}
        self._meshes: dict[tuple[Layout, tuple[str, ...]], Mesh] = {}  # by layout and all ranks' devices

    def own_gpu(self, is_on_gpu: bool = True) -> "torch.device | None":
        """The GPU that a bare "cuda" stands for on this rank. Every rank must ask; one on a CPU gets None.

        That is the current GPU if the host's ranks on GPUs each have a different one, as when each process
        sees only one GPU, or the program has chosen. Otherwise the rank's number among them decides.
        """
        import torch

        from parallel.communicator import Refusal
        from parallel.transport.cuda import gpu_identity

        transport = self._transport
        if transport is None:
            return torch.device("cuda", self._gpu_when_alone(torch.cuda.current_device(), self._local_index))

        gpu_count = torch.cuda.device_count() if is_on_gpu else 0
        current_gpu = gpu_identity(self.program_gpu_index) if gpu_count else None
        answers = transport.control.all_gather_objects((is_on_gpu, current_gpu))
        current_gpus = {rank: answers[rank][1] for rank in transport.host_ranks if answers[rank][0]}
        earlier_cpu_ranks = [
            rank for rank in transport.host_ranks if rank < self.index and not answers[rank][0]
        ]
        number = max(self._local_index - len(earlier_cpu_ranks), 0)
        if len(current_gpus) == 1:
            index = self._gpu_when_alone(self.program_gpu_index, number) if is_on_gpu else 0
        elif len(set(current_gpus.values())) == len(current_gpus):
            index = self.program_gpu_index
        else:
            index = number

        counts = transport.control.all_gather_objects((index + 1 if is_on_gpu else 0, gpu_count))
        shortages = [(needed, present) for needed, present in counts if needed > present]
        if shortages:
            needed, present = max(shortages)
            raise Refusal(ValueError(f"the layout needs {needed} GPUs on a host that has {present}"))
        return torch.device("cuda", index) if is_on_gpu else None

    def _gpu_when_alone(self, current_index: int, number: int) -> int:
        """The GPU of a model's only GPU rank on a host, where torchrun may have started other processes."""
        import torch

        has_program_chosen = current_index != 0
        if has_program_chosen or number >= torch.cuda.device_count():
            return current_index
        return number

    def mesh(self, layout: "Layout", device: "torch.device | str") -> "Mesh":
        """This rank's groups in `layout`. Every rank must ask.

        If there are several ranks and `device` is a GPU, it becomes the current one.
        """
        import torch

        from parallel.communicator import Refusal
        from parallel.mesh import Mesh

        if layout.size != self.size:
            raise Refusal(ValueError(f"{layout} needs {layout.size} ranks, but there are {self.size}"))
        layout = layout.without_layers()
        device = torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if self._transport is None:
            self.gpu = device if device.type == "cuda" else self.gpu
            return self._meshes.setdefault((layout, (str(device),)), Mesh.unconnected(layout, device=device))

        control = self._transport.control
        with control.together():
            if device.type == "cuda" and device.index >= (gpu_count := torch.cuda.device_count()):
                raise ValueError(
                    f"rank {self.index} is to run on {device}, but its host has {gpu_count} GPUs"
                )
        if device.type == "cuda":
            self.gpu = device
            torch.cuda.set_device(device)
        # If any one rank asks for another device, all ranks need new groups.
        devices = tuple(control.all_gather_objects(str(device)))
        if device.type == "cpu":
            self._take_spare_cores([devices[rank] for rank in self._transport.host_ranks])
        if (layout, devices) not in self._meshes:
            self._meshes[layout, devices] = self._transport.mesh(layout, device)
        return self._meshes[layout, devices]

    def _take_spare_cores(self, devices_on_host: Sequence[str]) -> None:
        """A rank on a GPU keeps only one core busy, so the host's ranks on CPUs get the rest of its share."""
        import torch

        if self._core_share is None:
            return
        cpu_ranks = devices_on_host.count("cpu")
        spare_cores = (len(devices_on_host) - cpu_ranks) * (self._core_share - 1)
        # A rank that is tied to some of the cores cannot use the others.
        thread_count = max(min(self._core_share + spare_cores // cpu_ranks, usable_cores()), self._core_share)
        if thread_count != self._thread_count:
            self._thread_count = thread_count
            torch.set_num_threads(thread_count)

    def notify(self, payload: Any, to_all: bool = False) -> None:
        """On rank 0, pass `payload` to the caller's `on_note` while the call goes on.

        With `to_all`, the programs of the other launched ranks get it too, when the call ends.
        """
        self.caller.notify(payload, to_all)

    def message_queue(self, name: Any) -> SimpleQueue[Any]:
        """On rank 0, the messages that the caller has sent to `name`. Unread ones stay for later calls."""
        return self._message_queues.setdefault(name, SimpleQueue())

    def interrupted(self) -> bool:
        """On rank 0, whether the caller wants this call to return soon. It is cheap enough for every step."""
        return self.caller.interrupted()

    def release_graphs(self) -> None:
        for value in list(self.state.values()):
            if isinstance(value, Resident):
                value.release_graphs()

    def discard(self, *keys: Any) -> None:
        """Drop entries of `state`, and return the GPU memory that they held to the driver."""
        for key in keys:
            # A variable for the entry would keep it alive through the garbage collection below.
            if isinstance(self.state.get(key), Resident):
                self.state[key].close()
            self.state.pop(key, None)
        if keys and self.gpu is not None:
            import torch

            gc.collect()  # hooks and FSDP2 tie modules together in reference cycles
            torch.cuda.empty_cache()

    def release(self) -> None:
        """Drop everything that this rank holds."""
        self.discard(*self.state)
        self._meshes.clear()
        self._message_queues.clear()


class Ranks(ABC):
    """Ranks that run functions together. If the caller is one of them, `local` is its rank."""

    size: int
    local: Rank | None = None

    def __init__(self) -> None:
        self._call_lock = threading.RLock()
        self._ended: str | None = None

    @property
    @abstractmethod
    def pids(self) -> list[int]:
        """The process id of each rank."""

    def call(self, function: Callable[..., Any], *args: Any, on_note: OnNote | None = None) -> Any:
        """Run `function(rank, *args)` on every rank, and return rank 0's result.

        If all ranks raise a `Refusal`, its error is raised here and they live on. Among several ranks, any
        other failure closes them all and becomes a RuntimeError that names the rank and the cause.
        """
        with self._call_lock:
            if self._ended:
                raise RuntimeError(self._ended)
            return self._call(function, args, on_note)

    def send(self, queue_name: Any, message: Any) -> None:
        """Put `message` in rank 0's `message_queue(queue_name)`, during a call or before the next.

        Any thread may send. Among launched ranks, only the messages of rank 0's program count.
        """
        if self.local is not None and self.local.index == 0 and not self._ended:
            self.local.message_queue(queue_name).put(message)

    def merge_over_callers(self, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        """The values that the programs of launched ranks give, merged as by `all_reduce_objects`."""
        return value

    def follow(self, farewell: Any = None) -> Any:
        """On a launched rank other than 0, run each call that rank 0 makes, until rank 0 calls `follow` too.

        Returns the `farewell` that rank 0 gave, or None if rank 0 closed the ranks instead.
        """
        return farewell

    @property
    def ended(self) -> str | None:
        """The reason why the ranks take no more calls, or None while they do."""
        return self._ended

    @property
    def has_other_callers(self) -> bool:
        """Whether every rank's own program makes each call."""
        return False

    def is_within_call(self) -> bool:
        """Whether this thread is running a call's function, or waiting for it."""
        return False

    def close(self) -> None:
        self._end("the ranks are closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _end(self, reason: str) -> None:
        if self._ended is None:
            self._ended = reason
        self._release()

    @abstractmethod
    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], on_note: OnNote | None) -> Any: ...

    @abstractmethod
    def _release(self) -> None:
        """Free everything. This may be called more than once."""


class _InProcessCaller(Caller):
    def __init__(self, on_note: OnNote) -> None:
        self._on_note = on_note

    def notify(self, payload: Any, to_all: bool = False) -> None:
        self._on_note(payload)


class InProcess(Ranks):
    """The caller is the only rank, and runs each function in its own thread. Exceptions pass unchanged."""

    size = 1
    local: Rank

    def __init__(self) -> None:
        super().__init__()
        self.local = Rank(None, launched_local_index(default=0))
        self._calling_thread: int | None = None
        # The rank and its state refer to each other, so dropping this object would not free them at once.
        finalizer = weakref.finalize(self, self.local.release)
        finalizer.atexit = False

    def is_within_call(self) -> bool:
        return self._calling_thread == threading.get_ident()

    @property
    def pids(self) -> list[int]:
        return [os.getpid()]

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], on_note: OnNote | None) -> Any:
        from parallel.communicator import Refusal

        # This call may come from within another, as from its `on_note`.
        outer_caller = self.local.caller
        outer_thread = self._calling_thread
        try:
            self.local.caller = Caller() if on_note is None else _InProcessCaller(on_note)
            self._calling_thread = threading.get_ident()
            return function(self.local, *arguments_of(0, args))
        except Refusal as refusal:
            error = refusal.error
        finally:
            self.local.caller = outer_caller
            self._calling_thread = outer_thread
        raise error  # outside the handler, so that the traceback does not show the Refusal as its context

    def _release(self) -> None:
        self.local.release()
