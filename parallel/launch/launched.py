"""Ranks that torchrun or the user's program has started. Each of them is a caller as well as a rank.

Usually every rank's program makes the same calls, and the ranks check that before each one. With `follow`,
the other ranks' programs wait while rank 0 leads: it sends them each of its calls, and they run it too.
"""

import atexit
import os
import pickle
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from parallel.communicator import Refusal
from parallel.launch.digest import digest
from parallel.launch.faults import REFUSAL_SECONDS, START_SECONDS, Fault
from parallel.launch.ranks import Caller, OnNote, Rank, launched_local_index
from parallel.launch.rendezvous import make_default_group
from parallel.launch.supervised import Call, Executor, Supervised
from parallel.launch.watchdog import Watchdog
from parallel.transport import wire
from parallel.transport.groups import run_with_deadline
from parallel.transport.network import LOOPBACK
from parallel.transport.transport import Transport

_executors: "weakref.WeakSet[_LaunchedExecutor]" = weakref.WeakSet()  # of all models in this process


class Launched(Supervised):
    """The members of `group`, or of the default process group. All of them must make this object together."""

    local: Rank

    def __init__(self, group: dist.ProcessGroup | None, timeout: float) -> None:
        start_timeout = max(timeout, START_SECONDS)
        if not dist.is_initialized():
            make_default_group(start_timeout)
            atexit.register(_destroy_default_group)
        transport = Transport(group, start_timeout)
        if transport.interface == LOOPBACK and transport.size == dist.get_world_size():
            os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK.name)
        if "OMP_NUM_THREADS" not in os.environ:
            thread_count = min(torch.get_num_threads(), transport.cores_per_rank)
            torch.set_num_threads(max(1, thread_count))
        index_on_host = transport.host_ranks.index(transport.rank)
        self.size = transport.size
        self.local = Rank(transport, launched_local_index(default=index_on_host))
        self._pids = [peer.pid for peer in transport.peers]
        self._launched_executor = _LaunchedExecutor(transport, self.local, timeout)
        _executors.add(self._launched_executor)
        super().__init__(self._launched_executor)

    @property
    def pids(self) -> list[int]:
        return list(self._pids)

    @property
    def has_other_callers(self) -> bool:
        return not self._launched_executor.is_leading

    def follow(self, farewell: Any = None) -> Any:
        while True:
            try:
                result = self.call(_follow_call, farewell)
            except Fault as fault:
                has_leader_closed = str(fault) == str(Fault.absent(0))
                if has_leader_closed:
                    return None
                raise
            if isinstance(result, _Farewell):
                return result.value

    def close(self) -> None:
        executor = self._launched_executor
        if executor.is_leading and not self._ended and executor.current_call is None:
            # Following too lets the other ranks return from `follow`, unless they have gone already.
            with suppress(RuntimeError):
                self.follow()
        super().close()

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], on_note: OnNote | None) -> Any:
        # The function runs in the executor's thread, and each thread has its own current GPU.
        self.local.program_gpu_index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        result = super()._call(function, args, on_note)
        if self.local.gpu is not None:
            torch.cuda.set_device(self.local.gpu)
        return result


class _Farewell(NamedTuple):
    """Marks the result of the call that ends `follow`, whose value may itself be None."""

    value: Any


def _follow_call(rank: Rank, farewell: Any) -> _Farewell:
    """The call that stands for whichever call rank 0 makes. It runs only once rank 0 makes this one too."""
    return _Farewell(farewell)


def _destroy_default_group() -> None:
    for executor in list(_executors):
        executor.release_graphs()
    if dist.is_initialized():
        run_with_deadline([dist.destroy_process_group])


class _CallSummary(NamedTuple):
    """What a rank tells the others about the call that its program has made."""

    name: str
    digests: list[bytes] | None  # of the function and of each argument, or None if the rank is following

    @classmethod
    def of(cls, call: Call) -> "_CallSummary":
        if call.function is _follow_call:
            return cls("follow", None)
        name = getattr(call.function, "__qualname__", type(call.function).__name__)
        return cls(name, [digest(value) for value in (call.function, *call.args)])

    @property
    def is_following(self) -> bool:
        return self.digests is None


class _LaunchedExecutor(Executor):
    """Runs this rank's part of each call, in step with the other ranks."""

    def __init__(self, transport: Transport, rank: Rank, timeout: float) -> None:
        super().__init__()
        self.is_leading = False  # whether this is rank 0, and the other ranks followed its last call
        self._transport = transport
        self._rank = rank
        self._watchdog = Watchdog(transport, timeout, on_fault=self._fail_current_call)

    def release_graphs(self) -> None:
        """This must come before the groups end. NCCL ends no group while a graph holds its collectives."""
        run_with_deadline([self._rank.release_graphs])

    def _fail_current_call(self, fault: Fault) -> None:
        call = self.current_call
        if call is not None:
            call.finish(error=fault)

    def _run(self, call: Call) -> Any:
        if self._watchdog.fault is not None:
            raise self._watchdog.fault
        self._watchdog.begin_call()
        self._rank.caller = call if self._rank.index == 0 else Caller()
        try:
            return self._run_in_step(call)
        except Refusal as refusal:
            raise refusal.error from refusal.error.__cause__
        except BaseException as error:
            raise self._first_cause(call, error) from None
        finally:
            self._watchdog.end_call()
            self._rank.caller = Caller()

    def _run_in_step(self, call: Call) -> Any:
        summaries = self._transport.control.all_gather_objects(_CallSummary.of(call))
        self._transport.flush()
        first, *others = summaries
        has_leader = not first.is_following and all(summary.is_following for summary in others)
        self.is_leading = has_leader and self._rank.index == 0
        if self.is_leading:
            return self._lead(call)
        if has_leader:
            return self._follow_leader()
        _require_same_calls(summaries)
        call.shared_notes = []
        return self._run_function(call)

    def _first_cause(self, call: Call, error: BaseException) -> Fault:
        """The fault that all ranks agree on, which `error` may only be a consequence of."""
        fault = error if isinstance(error, Fault) else Fault.raised(self._rank.index, error)
        if fault.is_like_lost_connection and call.outcome is None:
            self._watchdog.wait_for_silent_rank()
        if call.outcome is not None:
            return fault  # the watchdog or `close` has ended the call already, so nobody sees this
        return self._watchdog.report(fault)

    def _lead(self, call: Call) -> Any:
        control = self._transport.control
        try:
            pickled_call = bytes(wire.dumps((call.function, call.args)))
        except Exception as error:
            control.broadcast(None)
            raise Refusal(ValueError(f"the call cannot be sent to the ranks that follow: {error}")) from error
        control.broadcast(pickled_call)
        return self._run_function(call)

    def _follow_leader(self) -> None:
        pickled_call = self._transport.control.broadcast()
        if pickled_call is None:
            return
        with suppress(Refusal):  # rank 0's program handles a refusal, since it made the call
            function, args = pickle.loads(pickled_call)
            self._run_function(Call(function, args))

    def _run_function(self, call: Call) -> Any:
        """Run the function, and learn whether other ranks refused. All callers get rank 0's result."""
        control = self._transport.control
        result = None
        local_refusal = None
        try:
            result = call.function(self._rank, *call.args)
        except Refusal as refusal:
            local_refusal = refusal.error
            # If the others have not refused too, they may wait for this rank in a collective for ever.
            fault = Fault.refused_alone(control.rank, local_refusal)
            self._watchdog.expect_call_to_end(REFUSAL_SECONDS, otherwise=fault)

        errors = control.all_gather_objects(local_refusal)
        refusing_ranks = [rank for rank, error in enumerate(errors) if error is not None]
        if not refusing_ranks and call.shared_notes is not None:
            result, notes = control.broadcast((result, call.shared_notes))
            if control.rank != 0:  # rank 0's caller got the notes as they came
                for note in notes:
                    call.notify(note)
        self._transport.flush()

        if not refusing_ranks:
            return result
        if local_refusal is None or len(refusing_ranks) < control.size:
            raise Fault.refused_alone(refusing_ranks[0], errors[refusing_ranks[0]])
        raise Refusal(local_refusal)

    def _halt(self) -> None:
        self._watchdog.close()
        if self._watchdog.fault is not None or self._watchdog.is_in_call:
            self.release_graphs()
            self._transport.abort()

    def _free(self) -> None:
        self._rank.release()
        self._transport.close()


def _require_same_calls(summaries: list[_CallSummary]) -> None:
    first = summaries[0]
    for rank, summary in enumerate(summaries):
        if summary.digests == first.digests:
            continue
        if summary.name == first.name:
            difference = f"rank {rank} called {summary.name} with different arguments"
        else:
            difference = f"rank {rank} called {summary.name} where rank 0 called {first.name}"
        raise Refusal(ValueError(f"the ranks made different calls: {difference}"))
