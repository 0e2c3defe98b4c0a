"""The standing engine. A replica's first rank schedules, and the others run the plans that it sends."""

import time
from collections import deque
from dataclasses import replace
from queue import SimpleQueue

import torch

from parallel.launch import Rank
from parallel.mesh import Coordinates
from zoo.engine.dispatcher import Dispatcher
from zoo.engine.request import Message
from zoo.engine.runner import DrawnTokens, Runner
from zoo.engine.scheduler import ScheduledStep, Scheduler


class Engine:
    """Its requests last from one `run` to the next, and any other call on the ranks may come between."""

    def __init__(self, rank: Rank, runner: Runner) -> None:
        self.rank, self.runner, self.limits, self.mesh = rank, runner, runner.limits, runner.mesh
        self._clear()

    def forget(self) -> None:
        """Drop all that is cached. Requests go on from their tokens. Every rank must do so at once."""
        self.runner.forget()
        self.scheduler.forget()
        self.dispatcher.note_setback()

    def release(self) -> None:
        self.forget()
        self.runner.release()

    def resize(self, pages: int) -> None:
        """Release the cache, which will have `pages` when it is next allocated."""
        self.limits = self.runner.limits = self.scheduler.limits = replace(self.limits, pages=pages)
        self.release()

    def set_reuse(self, prefixes: bool, steps: bool) -> None:
        """Say whether prefixes are cached and decode steps are captured. What is cached now is dropped."""
        self.limits = self.runner.limits = self.scheduler.limits = replace(self.limits, prefix_cache=prefixes)
        self.runner.graphs.enabled = steps
        self.forget()

    @torch.inference_mode()
    def run(self, mailbox: SimpleQueue[Message], weight_version: int) -> None:
        """Take steps until no request is left, or the mail asks for a pause. Only rank 0 has mail."""
        try:
            if self.mesh.replica.rank:
                self._follow()
            else:
                self._lead(mailbox, weight_version)
        except BaseException:
            # Pages may be half written, and the books half kept. The caller fails every request.
            self._clear()
            raise

    def _clear(self) -> None:
        self.runner.forget()
        self.scheduler, self.dispatcher = Scheduler(self.limits), Dispatcher(self.rank, self.mesh.dp.size)
        self._flying: deque[tuple[ScheduledStep, DrawnTokens | None]] = deque()

    def _lead(self, mailbox: SimpleQueue[Message], weight_version: int) -> None:
        dp, scheduler, first = self.mesh.dp, self.scheduler, True
        while True:
            if dp.rank:
                inbox = dp.fetch(0)
            else:
                inbox, *others = self.dispatcher.deal(mailbox, first)
                for replica, theirs in enumerate(others, 1):
                    dp.post(theirs, replica)
            for request in inbox.requests:
                scheduler.add(request)
            for request in inbox.aborted:
                scheduler.abort(request)
            if inbox.seconds is None:
                while self._flying:
                    self._complete()
                self.runner.run(self.mesh.replica.broadcast(scheduler.take_plan()))
            else:
                self._advance(time.monotonic() + inbox.seconds, mailbox)
            report = scheduler.report()
            report.weight_version = weight_version
            if reports := dp.gather_objects(report):
                self.dispatcher.report(reports)
            if inbox.seconds is None:
                return
            first = False

    def _advance(self, deadline: float, mailbox: SimpleQueue[Message]) -> None:
        scheduler, limits = self.scheduler, self.limits
        # The next step is planned while others run. One more than the stages keeps them all busy.
        depth = limits.stages + 1 if limits.stages > 1 or limits.lookahead else 1
        while scheduler.unfinished:
            while len(self._flying) < depth and (step := scheduler.next_step()):
                self._flying.append((step, self.runner.run(self.mesh.replica.broadcast(step.plan))))
            if self._flying:
                self._complete()
            # Several replicas report together, so none of them stops early for the others to wait on.
            has_news = self.mesh.dp.size == 1 and (scheduler.ledger.finished or not mailbox.empty())
            if has_news or time.monotonic() >= deadline:
                return

    def _complete(self) -> None:
        step, drawn = self._flying.popleft()
        replica = self.mesh.replica
        tokens = drawn.wait() if drawn else None
        if self.limits.stages > 1:
            layout = self.mesh.layout
            sampling_rank = layout.rank_at(Coordinates(pp=layout.pp - 1))
            tokens = replica.fetch(sampling_rank)
        if tokens is not None:
            self.scheduler.complete(step, tokens)

    def _follow(self) -> None:
        replica, runner = self.mesh.replica, self.runner
        while True:
            plan = replica.broadcast()
            drawn = runner.run(plan)
            if not plan.rows:
                return
            if runner.sampler:
                replica.post(drawn.wait() if drawn else None, 0)
