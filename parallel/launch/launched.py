"""Ranks that were started by torchrun or by the program itself. Each of them is also a caller."""

import atexit
import os
import pickle
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from parallel.communicator import Refusal
from parallel.launch.digest import digest
from parallel.launch.faults import REFUSAL_SECONDS, START_SECONDS, Fault
from parallel.launch.ranks import Caller, OnNote, Rank, launched_local_index
from parallel.launch.supervised import Call, Executor, Supervised
from parallel.launch.watchdog import Watch
from parallel.transport import wire
from parallel.transport.groups import run_bounded
from parallel.transport.transport import Transport

_members: "weakref.WeakSet[_Member]" = weakref.WeakSet()


class Launched(Supervised):
    local: Rank

    def __init__(self, group: dist.ProcessGroup | None, timeout: float) -> None:
        patience = max(timeout, START_SECONDS)
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=timedelta(seconds=patience))
            atexit.register(_leave_world)
        transport = Transport(group or dist.distributed_c10d._get_default_group(), patience)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, min(torch.get_num_threads(), transport.cores_per_rank)))
        self.size = transport.size
        self.local = Rank(transport, launched_local_index(transport.neighbours.index(transport.rank)))
        self._pids = [peer.pid for peer in transport.peers]
        self._member = _Member(transport, self.local, timeout)
        _members.add(self._member)
        super().__init__(self._member)

    @property
    def pids(self) -> list[int]:
        return list(self._pids)

    @property
    def has_other_callers(self) -> bool:
        return not self._member.leads

    def follow(self, farewell: Any = None) -> Any:
        while True:
            try:
                if (ending := self.call(_follow, farewell)) is not None:
                    return ending[0]
            except Fault as fault:
                if str(fault) != str(Fault.absent(0)):
                    raise
                return None

    def close(self) -> None:
        if self._member.leads and not self._ended and self._member.current is None:
            with suppress(RuntimeError):  # they have gone already
                self.follow()
        super().close()

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], on_note: OnNote | None) -> Any:
        self.local.programs_gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        result = super()._call(function, args, on_note)
        if self.local.gpu:
            torch.cuda.set_device(self.local.gpu)  # each thread has its own current device
        return result


def _follow(rank: Rank, farewell: Any) -> tuple[Any]:
    """As a call, stands for whichever rank 0 makes. It runs only when that is this one too."""
    return (farewell,)


def _leave_world() -> None:
    for member in list(_members):
        member.release_graphs()
    if dist.is_initialized():
        run_bounded([dist.destroy_process_group])


class _Member(Executor):
    def __init__(self, transport: Transport, rank: Rank, timeout: float) -> None:
        super().__init__()
        self._transport, self._rank = transport, rank
        self.leads = False  # whether this is rank 0, and the others followed its last call
        self._watch = Watch(transport, timeout, self._fail)

    def release_graphs(self) -> None:
        """NCCL ends no group while a graph holds its collectives."""
        run_bounded([self._rank.release_graphs])

    def _fail(self, fault: Fault) -> None:
        if call := self.current:
            call.finish(error=fault)

    def _run(self, call: Call) -> Any:
        if self._watch.fault:
            raise self._watch.fault
        self._watch.begin_call()
        self._rank.caller = Caller() if self._rank.index else call
        try:
            if not self._agree(call):
                call.shared_notes = []
                return self._perform(call)
            return self._lead(call) if self._rank.index == 0 else self._follow()
        except Refusal as refusal:
            raise refusal.error from refusal.error.__cause__
        except BaseException as error:
            fault = error if isinstance(error, Fault) else Fault.raised(self._rank.index, error)
            if fault.may_be_knock_on and call.outcome is None:
                self._watch.suspect()
            raise (fault if call.outcome else self._watch.report(fault)) from None
        finally:
            self._watch.in_call = False
            self._rank.caller = Caller()

    def _agree(self, call: Call) -> bool:
        """Refuse calls that differ. True if the others follow rank 0 into its call."""
        name = getattr(call.function, "__qualname__", type(call.function).__name__)
        follows = call.function is _follow
        digests = None if follows else [digest(part) for part in (call.function, *call.args)]
        calls = self._transport.control.all_gather_objects(("follow" if follows else name, digests))
        self._transport.flush()
        led = calls[0][1] is not None and all(theirs is None for _, theirs in calls[1:])
        self.leads = led and self._rank.index == 0
        if led:
            return True
        for rank, (other, digests) in enumerate(calls):
            if digests != calls[0][1]:
                how = (
                    "with different arguments"
                    if other == calls[0][0]
                    else f"where rank 0 called {calls[0][0]}"
                )
                raise Refusal(ValueError(f"the ranks made different calls: rank {rank} called {other} {how}"))
        return False

    def _lead(self, call: Call) -> Any:
        try:
            work = bytes(wire.dumps((call.function, call.args)))
        except Exception as error:
            self._transport.control.broadcast(None)
            raise Refusal(ValueError(f"the call cannot be sent to the ranks that follow: {error}")) from error
        self._transport.control.broadcast(work)
        return self._perform(call)

    def _follow(self) -> None:
        if work := self._transport.control.broadcast():
            with suppress(Refusal):  # which is rank 0's to handle
                self._perform(Call(*pickle.loads(work)))

    def _perform(self, call: Call) -> Any:
        control = self._transport.control
        value = refused = None
        try:
            value = call.function(self._rank, *call.args)
        except Refusal as refusal:
            refused = refusal.error
            self._watch.expect_end(REFUSAL_SECONDS, Fault.refused_alone(control.rank, refused))
        refusals = control.all_gather_objects(refused)
        if all(error is None for error in refusals) and call.shared_notes is not None:
            value, notes = control.broadcast((value, call.shared_notes))
            for note in notes if control.rank else ():
                call.notify(note)
        self._transport.flush()
        for rank, error in enumerate(refusals):
            if error is not None:
                raise Fault.refused_alone(rank, error) if None in refusals else Refusal(refused or error)
        return value

    def _halt(self) -> None:
        self._watch.close()
        if self._watch.fault or self._watch.in_call:
            self.release_graphs()
            self._transport.abort()

    def _free(self) -> None:
        self._rank.release()
        self._transport.close()
