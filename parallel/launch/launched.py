"""Ranks that torchrun or the user's program has started. Each of them is a caller as well as a rank.

Usually every rank's program makes the same calls, and the ranks check that before each one. With `follow`,
the other ranks' programs wait while rank 0 leads: it sends them each of its calls, and they run it too.
The call goes straight to each rank, and the ranks then merge their `_Ending`.
"""

import atexit
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from parallel.communicator import Refusal, Unsendable, first_given
from parallel.launch.digest import digest
from parallel.launch.faults import REFUSAL_SECONDS, START_SECONDS, Fault
from parallel.launch.ranks import Caller, OnNote, Rank, arguments_of, calls_by_rank, launched_local_index
from parallel.launch.rendezvous import make_default_group
from parallel.launch.supervised import Call, Executor, Supervised
from parallel.launch.watchdog import Watchdog
from parallel.transport.groups import run_with_deadline
from parallel.transport.network import LOOPBACK
from parallel.transport.transport import Transport
from parallel.transport.vocabulary import vocabulary

_executors: "weakref.WeakSet[_LaunchedExecutor]" = weakref.WeakSet()  # of all models in this process

# What a leader may send in the place of a call.
_LEADER_FOLLOWS = "the leader follows too"
_CALL_WITHDRAWN = "the call could not be sent"

vocabulary.allow_packages(__name__)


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
        core_share = None
        if "OMP_NUM_THREADS" not in os.environ:
            core_share = max(1, min(torch.get_num_threads(), transport.cores_per_rank))
            torch.set_num_threads(core_share)
        index_on_host = transport.host_ranks.index(transport.rank)
        self.size = transport.size
        self.local = Rank(transport, launched_local_index(default=index_on_host), core_share)
        self._control = transport.control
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

    def merge_over_callers(self, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        control = self._control
        # The value is no argument of the call, since the programs must agree on those.
        return self.call(lambda _, merge: control.all_reduce_objects(value, merge), merge)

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
        self.local.background.wait()  # a follower's program has no other way to wait for its part of a job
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

    rank: int
    name: str
    digest: bytes | None  # of the function and the arguments, or None if the rank is following

    @classmethod
    def of(cls, call: Call, rank: int) -> "_CallSummary":
        if call.function is _follow_call:
            return cls(rank, "follow", None)
        name = getattr(call.function, "__qualname__", type(call.function).__name__)
        return cls(rank, name, digest((call.function, *call.args)))

    @property
    def is_following(self) -> bool:
        return self.digest is None


class _Calls(NamedTuple):
    """The calls of some consecutive ranks."""

    first: _CallSummary
    follower_count: int
    first_other: _CallSummary | None = None  # the first that differs from `first`

    def merged(self, later: "_Calls") -> "_Calls":
        later_other = later.first_other if later.first.digest == self.first.digest else later.first
        follower_count = self.follower_count + later.follower_count
        return _Calls(self.first, follower_count, first_given(self.first_other, later_other))

    def require_same(self) -> None:
        other = self.first_other
        if other is None:
            return
        if other.name == self.first.name:
            difference = f"rank {other.rank} called {other.name} with different arguments"
        else:
            difference = f"rank {other.rank} called {other.name} where rank 0 called {self.first.name}"
        raise Refusal(ValueError(f"the ranks made different calls: {difference}"))


class _Ending(NamedTuple):
    """How the call has ended on some consecutive ranks."""

    refusal_count: int = 0
    first_refusal: tuple[int, Exception] | None = None  # with its rank
    # These are rank 0's, if the other ranks' programs have made the call too.
    result: Any = None
    notes: Sequence[Any] = ()
    why_unsent: str | None = None  # if those two could not be sent

    def merged(self, later: "_Ending") -> "_Ending":
        return self._replace(
            refusal_count=self.refusal_count + later.refusal_count,
            first_refusal=first_given(self.first_refusal, later.first_refusal),
        )


class _LaunchedExecutor(Executor):
    """Runs this rank's part of each call, in step with the other ranks."""

    def __init__(self, transport: Transport, rank: Rank, timeout: float) -> None:
        super().__init__()
        self._has_leader = False  # whether the other ranks follow rank 0, as they do until it follows too
        self._transport = transport
        self._rank = rank
        self._watchdog = Watchdog(transport, timeout, rank.background, on_fault=self._fail_current_call)
        rank.background.report = self._watchdog.report

    @property
    def is_leading(self) -> bool:
        return self._has_leader and self._rank.index == 0

    def release_graphs(self) -> None:
        """This must come before the groups end. NCCL ends no group while a graph holds its collectives."""
        run_with_deadline([self._rank.release_graphs])

    def _fail_current_call(self, fault: Fault) -> None:
        self._rank.background.fail(fault)
        call = self.current_call
        if call is not None:
            call.finish(error=fault)

    def _run(self, call: Call) -> Any:
        if self._watchdog.fault is not None:
            raise self._watchdog.fault
        if self._has_leader and not self.is_leading and call.function is not _follow_call:
            raise ValueError(f"rank {self._rank.index} follows rank 0, so it must call follow() again")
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
        if not self._has_leader:
            control = self._transport.control
            summary = _CallSummary.of(call, control.rank)
            calls = control.all_reduce_objects(_Calls(summary, int(summary.is_following)), _Calls.merged)
            self._transport.flush()
            self._has_leader = not calls.first.is_following and calls.follower_count == control.size - 1
            if not self._has_leader:
                calls.require_same()
                return self._run_on_all_callers(call)
        return self._lead(call) if self.is_leading else self._follow_leader(call)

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
        if call.function is _follow_call:
            control.broadcast(_LEADER_FOLLOWS)
            return self._end_following(call)
        try:
            control.scatter(calls_by_rank(call.function, call.args, control.size))
        except Unsendable as error:
            control.broadcast(_CALL_WITHDRAWN)
            raise Refusal(ValueError(f"the call cannot be sent to the ranks that follow: {error}")) from error
        return self._run_function(call)

    def _follow_leader(self, call: Call) -> Any:
        order = self._transport.control.broadcast()
        if order == _LEADER_FOLLOWS:
            return self._end_following(call)
        if order != _CALL_WITHDRAWN:
            with suppress(Refusal):  # rank 0's program handles a refusal, since it made the call
                self._run_function(Call(*order))
        return None

    def _end_following(self, call: Call) -> Any:
        self._has_leader = False
        return self._run_on_all_callers(call)

    def _run_on_all_callers(self, call: Call) -> Any:
        call.shared_notes = []
        return self._run_function(call)

    def _run_function(self, call: Call) -> Any:
        """Run the function, and learn whether other ranks refused. All callers get rank 0's result."""
        control = self._transport.control
        result = None
        local_refusal = None
        try:
            result = call.function(self._rank, *arguments_of(control.rank, call.args))
        except Refusal as refusal:
            local_refusal = refusal.error
            # If the others have not refused too, they may wait for this rank in a collective for ever.
            fault = Fault.refused_alone(control.rank, local_refusal)
            self._watchdog.expect_call_to_end(REFUSAL_SECONDS, otherwise=fault)

        ending = _Ending() if local_refusal is None else _Ending(1, (control.rank, local_refusal))
        if control.rank == 0 and local_refusal is None and call.shared_notes is not None:
            ending = self._ending_with(result, call.shared_notes)
        shared = control.all_reduce_objects(ending, _Ending.merged)
        self._transport.flush()
        self._watchdog.require_no_missed_fault()

        if local_refusal is not None and shared.refusal_count == control.size:
            raise Refusal(local_refusal)
        if shared.first_refusal is not None:
            raise Fault.refused_alone(*shared.first_refusal)
        if shared.why_unsent is not None:
            raise Refusal(ValueError(f"the result cannot be sent to the other ranks: {shared.why_unsent}"))
        if control.rank == 0:  # whose caller got the notes as they came
            return result
        for note in shared.notes:
            call.notify(note)
        return shared.result

    def _ending_with(self, result: Any, notes: list[Any]) -> _Ending:
        ending = _Ending(result=result, notes=notes)
        try:
            self._transport.control.require_sendable(ending)
        except Unsendable as error:
            return _Ending(why_unsent=str(error))
        return ending

    def _halt(self) -> None:
        self._watchdog.close()
        if self._watchdog.fault is not None or self._watchdog.is_at_work:
            self.release_graphs()
            self._transport.abort()

    def _free(self) -> None:
        self._rank.background.join()
        self._rank.release()
        self._transport.close()
