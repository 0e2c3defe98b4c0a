"""What a function sees on each rank, and what its caller holds."""

import gc
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    import torch

    from parallel.mesh import Layout, Mesh
    from parallel.transport.transport import Transport

OnNote = Callable[[Any], object]


def check_limits(size: int, timeout: float) -> None:
    if size < 1:
        raise ValueError(f"the number of ranks must be at least 1, not {size}")
    if not 0 < timeout <= 1e6:
        raise ValueError(f"timeout must be above 0 and at most a million seconds, not {timeout}")


class Caller:
    """Rank 0's way to the program that made the call. This base hears nothing."""

    def notify(self, payload: Any, to_all: bool = False) -> None:
        pass

    def interrupted(self) -> bool:
        return False


@dataclass(frozen=True)
class ByRank:
    """An argument of a call on workers, of which each gets only its own entry."""

    values: Sequence[Any]


class Resident:
    """What `Rank.state` holds of a GPU's resources, and must give up before the rank's groups end."""

    def release_graphs(self) -> None:
        """May be called from any thread, even during a call."""

    def close(self) -> None:
        pass


class Rank:
    """The first argument of a function that runs on the ranks. `state` lasts from one call to the next."""

    def __init__(self, network: "Transport | None" = None, local_index: int = 0) -> None:
        self.index, self.size = (network.rank, network.size) if network else (0, 1)
        self.state: dict[Any, Any] = {}
        self.caller = Caller()
        self.gpu: torch.device | None = None
        self.programs_gpu = 0  # the current device of the program that made this call, if it is this rank
        self._local_index = local_index  # among the host's processes
        self._transport = network
        self._mailboxes: dict[Any, SimpleQueue[Any]] = {}
        self._meshes: dict[tuple[Layout, tuple[str, ...]], Mesh] = {}

    def own_gpu(self) -> "torch.device":
        """The GPU that a bare "cuda" stands for. Every rank must ask.

        It is the current one where that gives each of a host's ranks its own, as it does when each sees only
        one, or the program has chosen. Otherwise it has the rank's number on its host.
        """
        import torch

        from parallel.communicator import Communicator, Refusal
        from parallel.transport.cuda import gpu_identity

        transport, count, numbered = self._transport, torch.cuda.device_count(), self._local_index
        current = self.programs_gpu if transport else torch.cuda.current_device()
        if transport is None:
            return torch.device("cuda", current if current or numbered >= count else numbered)
        control: Communicator = transport.control
        currents = control.all_gather_objects(gpu_identity(current))
        near = [currents[rank] for rank in transport.neighbours]
        is_chosen = len(set(near)) == len(near) and (len(near) > 1 or current or numbered >= count)
        index = current if is_chosen else numbered
        if lacking := [pair for pair in control.all_gather_objects((index + 1, count)) if pair[0] > pair[1]]:
            raise Refusal(ValueError("the layout needs {} GPUs on a host that has {}".format(*max(lacking))))
        return torch.device("cuda", index)

    def mesh(self, layout: "Layout", device: "torch.device | str") -> "Mesh":
        """This rank's place in `layout`. Every rank must ask. Among several, a GPU becomes current."""
        import torch

        from parallel.communicator import Refusal
        from parallel.mesh import Mesh

        if layout.size != self.size:
            raise Refusal(ValueError(f"{layout} needs {layout.size} ranks, but there are {self.size}"))
        device = torch.device(device)
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            self.gpu = device = torch.device("cuda", index)
        layout = layout.without_layers()
        if self._transport is None:
            return self._meshes.setdefault((layout, (str(device),)), Mesh.unconnected(layout, device=device))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # A change of device on one rank means new groups for all.
        devices = tuple(self._transport.control.all_gather_objects(str(device)))
        if (layout, devices) not in self._meshes:
            self._meshes[layout, devices] = self._transport.mesh(layout, device)
        return self._meshes[layout, devices]

    def notify(self, payload: Any, to_all: bool = False) -> None:
        """On rank 0, pass `payload` to the caller's `on_note` while the call goes on.

        With `to_all`, the other launched callers get it too, when the call ends.
        """
        self.caller.notify(payload, to_all)

    def message_queue(self, name: Any) -> SimpleQueue[Any]:
        """On rank 0, the messages that the caller has sent under `name`. Unread ones stay for later."""
        return self._mailboxes.setdefault(name, SimpleQueue())

    def interrupted(self) -> bool:
        """On rank 0, whether the caller wants this call to return soon. Cheap enough for every step."""
        return self.caller.interrupted()

    def release_graphs(self) -> None:
        for value in list(self.state.values()):
            if isinstance(value, Resident):
                value.release_graphs()

    def discard(self, *keys: Any) -> None:
        """Drop entries of `state`, and return what they held of a GPU to the driver."""
        for key in keys:
            if isinstance(self.state.get(key), Resident):
                self.state[key].close()
            self.state.pop(key, None)
        if keys and self.gpu is not None:
            import torch

            gc.collect()  # hooks and FSDP2 tie modules in cycles
            torch.cuda.empty_cache()

    def release(self) -> None:
        self.discard(*self.state)
        self._meshes.clear()
        self._mailboxes.clear()


def launched_local_index(otherwise: int) -> int:
    return int(os.environ.get("LOCAL_RANK", otherwise))


class Ranks(ABC):
    """Ranks that run functions together. `local` is the caller's own rank, where it is one."""

    size: int
    local: Rank | None = None

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._ended: str | None = None

    @property
    @abstractmethod
    def pids(self) -> list[int]:
        """The process of each rank."""

    def call(self, function: Callable[..., Any], *args: Any, on_note: OnNote | None = None) -> Any:
        """Run `function(rank, *args)` on every rank, and return rank 0's result.

        If all ranks raise a `Refusal`, its error is raised here and they live on. Among several ranks, any
        other failure closes them all and becomes a RuntimeError that names the rank and the cause.
        """
        with self._lock:
            if self._ended:
                raise RuntimeError(self._ended)
            return self._call(function, args, on_note)

    def send(self, mailbox: Any, message: Any) -> None:
        """Put `message` in a mailbox of rank 0, from any thread, during a call or before the next.

        Of launched callers, only rank 0's messages count.
        """
        if self.local and self.local.index == 0 and not self._ended:
            self.local.message_queue(mailbox).put(message)

    def follow(self, farewell: Any = None) -> Any:
        """On launched ranks but the first, make its calls with it until it follows too.

        Returns its `farewell`, or None if it closed the ranks instead.
        """
        return farewell

    @property
    def ended(self) -> str | None:
        """Why they take no more calls, once they do not."""
        return self._ended

    @property
    def has_other_callers(self) -> bool:
        """Whether each call is made by every rank's own program."""
        return False

    def is_within_call(self) -> bool:
        """Whether this thread is the one that runs a call's function now, or waits for it."""
        return False

    def close(self) -> None:
        self._end("the ranks are closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _end(self, reason: str) -> None:
        self._ended = self._ended or reason
        self._release()

    @abstractmethod
    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], on_note: OnNote | None) -> Any: ...

    @abstractmethod
    def _release(self) -> None:
        """Free everything. May be called again."""


class _Direct(Caller):
    def __init__(self, on_note: OnNote) -> None:
        self._on_note = on_note

    def notify(self, payload: Any, to_all: bool = False) -> None:
        self._on_note(payload)


class InProcess(Ranks):
    """The caller is the only rank. Exceptions pass through as they are."""

    size = 1
    local: Rank

    def __init__(self) -> None:
        super().__init__()
        self.local = Rank(None, launched_local_index(0))
        weakref.finalize(
            self, self.local.release
        ).atexit = False  # the rank and its state refer to each other
        self._thread: int | None = None

    def is_within_call(self) -> bool:
        return self._thread == threading.get_ident()

    @property
    def pids(self) -> list[int]:
        return [os.getpid()]

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], on_note: OnNote | None) -> Any:
        from parallel.communicator import Refusal

        outer, self.local.caller = self.local.caller, _Direct(on_note) if on_note else Caller()
        within, self._thread = self._thread, threading.get_ident()
        try:
            return function(self.local, *args)
        except Refusal as refusal:
            error = refusal.error
        finally:
            self.local.caller, self._thread = outer, within
        raise error

    def _release(self) -> None:
        self.local.release()
