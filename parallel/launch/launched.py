"""Ranks that torchrun or the user's program has started. Each of them is a caller as well as a rank.

Usually every rank's program makes the same calls, and the ranks check that before each one. With `follow`,
the other ranks' programs wait while rank 0 leads: it sends them each of its calls, and they run it too.
Such a call costs one round trip: the call goes out, and each rank's `_Ending` comes back.
"""

import atexit
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from parallel.communicator import Refusal, Unsendable
from parallel.launch.digest import digest
from parallel.launch.faults import REFUSAL_SECONDS, START_SECONDS, Fault
from parallel.launch.ranks import Caller, OnNote, Rank, launched_local_index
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


class _Ending(NamedTuple):
    """What a rank tells the others once its part of a call is done."""

    refusal: Exception | None = None
    # These are rank 0's, if the other ranks' programs have made the call too.
    result: Any = None
    notes: Sequence[Any] = ()
    why_unsent: str | None = None  # if those two could not be sent


class _LaunchedExecutor(Executor):
    """Runs this rank's part of each call, in step with the other ranks."""

    def __init__(self, transport: Transport, rank: Rank, timeout: float) -> None:
        super().__init__()
        self._has_leader = False  # whether the other ranks follow rank 0, as they do until it follows too
        self._transport = transport
        self._rank = rank
        self._watchdog = Watchdog(transport, timeout, on_fault=self._fail_current_call)

    @property
    def is_leading(self) -> bool:
        return self._has_leader and self._rank.index == 0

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
            summaries = self._transport.control.all_gather_objects(_CallSummary.of(call))
            self._transport.flush()
            first, *others = summaries
            self._has_leader = not first.is_following and all(summary.is_following for summary in others)
            if not self._has_leader:
                _require_same_calls(summaries)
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
            control.broadcast((call.function, call.args))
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
            result = call.function(self._rank, *call.args)
        except Refusal as refusal:
            local_refusal = refusal.error
            # If the others have not refused too, they may wait for this rank in a collective for ever.
            fault = Fault.refused_alone(control.rank, local_refusal)
            self._watchdog.expect_call_to_end(REFUSAL_SECONDS, otherwise=fault)

        ending = _Ending(local_refusal)
        if control.rank == 0 and local_refusal is None and call.shared_notes is not None:
            ending = self._ending_with(result, call.shared_notes)
        endings = control.all_gather_objects(ending)
        self._transport.flush()
        self._watchdog.require_no_missed_fault()

        refusing_ranks = [rank for rank, each in enumerate(endings) if each.refusal is not None]
        if local_refusal is not None and len(refusing_ranks) == control.size:
            raise Refusal(local_refusal)
        if refusing_ranks:
            raise Fault.refused_alone(refusing_ranks[0], endings[refusing_ranks[0]].refusal)
        shared = endings[0]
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
