"""Continuous batching: which tokens each step computes. It runs on one rank of a replica, with no tensors."""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from zoo.core.batch import PAGE
from zoo.core.prompt import Prompt
from zoo.engine.limits import SchedulerLimits
from zoo.engine.plan import Admission, Prefill, StepPlan
from zoo.engine.report_builder import ReportBuilder
from zoo.engine.request import EngineRequest, Report
from zoo.engine.sampling.tokens import SampledTokens
from zoo.engine.sequence import Sequence, WaitingSequences
from zoo.engine.sequence_slots import SequenceSlots
from zoo.engine.state.manager import StateManager

_CALLS_CONSIDERED = 8  # for a seat, when the first ones wait for a prefix that is being computed


class ScheduledStep(NamedTuple):
    plan: StepPlan
    tickets: np.ndarray  # of the seats that draw


class Scheduler:
    """Decoding goes first, and prompts fill the step. When pages run out, the youngest gives way."""

    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits, self.seats, self.state = limits, SequenceSlots(limits.seats), StateManager(limits)
        self.unfinished: dict[int, Sequence] = {}
        self.waiting = WaitingSequences()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.prefilling: dict[Sequence, None] = {}  # those among them that still go in chunks
        self.ledger = ReportBuilder()
        self._drafts: dict[int, list[int]] = {}  # by seat, until its next step is planned
        # Drafts are extra rows of a decode step. Slots cannot follow those, so there they end a chunk.
        self._drafts_in_chunks = limits.drafts and limits.snapshots is not None
        self._users: Counter[Prompt] = Counter()  # the sequences that have chunks of each prompt to come
        self._sent: dict[Prompt, int] = {}  # the prompts that the ranks hold, with their numbers
        self._prompt_numbers = itertools.count()
        self._plan = StepPlan()  # the next one, as far as it is made
        self._gave_way = False

    def add(self, request: EngineRequest) -> None:
        self.unfinished[request.id] = sequence = Sequence(request)
        self._users[sequence.prompt] += 1
        self.waiting.add(sequence)

    def abort(self, request: int) -> None:
        """End a request, if it is here and has not ended. Tokens in flight for it are dropped."""
        if sequence := self.unfinished.pop(request, None):
            if sequence.seat < 0:
                self.waiting.remove(sequence)
                self._done_with_prompt(sequence)
            else:
                self._unseat(sequence)

    def forget(self) -> None:
        """Drop all cached state, with no step in flight. Sequences go on from their tokens."""
        while self.running:
            self._preempt(next(reversed(self.running)))
        self.state, self._plan = StateManager(self.limits), StepPlan()
        self._sent.clear()

    def next_step(self) -> ScheduledStep | None:
        """None if all must wait for steps in flight, or are finished."""
        limits, seats = self.limits, self.seats
        self._gave_way = False
        # Sequences are spread over as many micro-batches as stages, so that every stage has work.
        ready = seats.ready(limits.lookahead)[
            : min(-(-len(self.running) // limits.stages), limits.chunk_tokens)
        ]
        positions = seats.computed[ready]
        if len(turning := (positions % PAGE == 0).nonzero()[0]):
            self._turn_pages(ready[turning], positions[turning])
        if self.prefilling or self.waiting:
            self._add_prefills(limits.chunk_tokens - len(ready))
        if self._gave_way:
            ready = ready[seats.tickets[ready] > 0]
            positions = seats.computed[ready]
        if not len(ready) and not self._plan.prefills:
            return None
        self._plan.decodes = np.array([ready, positions, seats.tokens[ready, positions]])
        seats.computed[ready] = positions + 1
        if self._drafts and not self._drafts_in_chunks:
            self._add_drafts()
        plan = self.take_plan()
        self.ledger.counts["steps"] += 1
        self.ledger.counts["computed_tokens"] += plan.rows
        return ScheduledStep(plan, seats.tickets[plan.draws[0]])

    def take_plan(self) -> StepPlan:
        """The plan as it stands. Between steps it has no rows, and only brings the ranks up to date."""
        plan, self._plan = self._plan, StepPlan()
        self.state.hand_over(plan)
        plan.spent_prompts = [
            self._sent.pop(prompt) for prompt in list(self._sent) if prompt not in self._users
        ]
        return plan

    def complete(self, step: ScheduledStep, tokens: SampledTokens) -> None:
        """Take the tokens that a step drew."""
        seats, ledger, (drew, lengths), tickets = self.seats, self.ledger, step.plan.draws, step.tickets
        if (rows := tokens.rows) is not None:
            drew, lengths, tickets = drew[rows], lengths[rows], tickets[rows]
        ids, logprobs, kept = tokens.ids, tokens.logprobs, seats.tickets[drew] == tickets
        stopped = seats.are_stop_tokens(drew, ids)
        if tokens.unmet:
            stopped[tokens.unmet] = False
        ended = stopped | (lengths + 1 == seats.limits[drew])
        if tokens.errors:
            ended[list(tokens.errors)] = True
        finished = []
        for row in (ended & kept).nonzero()[0].tolist():
            if kept[row]:
                kept[row + 1 :] &= drew[row + 1 :] != drew[row]  # its drafts may have gone on past its end
                finished.append(request := int(seats.requests[drew[row]]))
                ledger.finished[request] = (
                    "error" if row in tokens.errors else "stop" if stopped[row] else "length"
                )
                ledger.errors |= {request: tokens.errors[row]} if row in tokens.errors else {}
        for row in sorted(filter(kept.__getitem__, tokens.top)):
            ledger.top.setdefault(int(seats.requests[drew[row]]), []).append(tokens.top[row])
        if not kept.all():
            drew, lengths, ids, logprobs = drew[kept], lengths[kept], ids[kept], logprobs[kept]
        seats.tokens[drew, lengths], seats.known[drew] = ids, lengths + 1
        ledger.drawn.append((seats.requests[drew], ids, logprobs))
        if self.limits.drafts:
            self._settle_drafts(step.plan, drew, tokens.drafts)
        for request in finished:
            self.abort(request)
        if self.limits.recomputes:
            for seat in drew[(lengths == self.limits.stable_length) & (seats.tickets[drew] > 0)]:
                self._preempt(self.unfinished[seats.requests[seat]])

    def report(self) -> Report:
        ledger, self.ledger = self.ledger, ReportBuilder()
        return ledger.report(len(self.running))

    def _add_drafts(self) -> None:
        room, rows = self.limits.chunk_tokens - self._plan.rows, []
        for seat, position, token in self._plan.decodes.T.tolist():
            sequence = self.seats.owners[seat]
            assert sequence is not None
            drafts = self._take_drafts(sequence, position, position + 1, room)
            rows += [(seat, *pair) for pair in enumerate([token, *drafts], position)]
            room -= len(drafts)
        self._plan.decodes = np.array(rows, np.int64).reshape(-1, 3).T.copy()

    def _take_drafts(self, sequence: Sequence, start: int, known: int, room: int) -> list[int]:
        """Those that fit after the planned tokens from `start` to `known`, without a preemption."""
        state, most = self.state, min(room, self._last_position(sequence, known) - known)
        drafts = self._drafts.pop(sequence.seat, [])[: max(most, 0)]
        stop = known + len(drafts)
        if not drafts or state.pages.missing(sequence, stop) > state.pages.pool.available:
            return []
        if state.slots and (known - start > PAGE or not state.slots.back_up(sequence)):
            return []
        state.trim(sequence, start, known)
        state.pages.grow(sequence, stop)
        self.seats.make_room(stop + PAGE)
        self.seats.computed[sequence.seat] = stop
        self.ledger.counts["drafted_tokens"] += len(drafts)
        return drafts

    def _settle_drafts(self, plan: StepPlan, drew: np.ndarray, drafts: dict[int, list[int]]) -> None:
        """Go back to the last token that was drafted rightly, or with slots to where the chunk began."""
        seats, slots, present = self.seats, self.state.slots, set(drew.tolist())
        self.ledger.counts["accepted_tokens"] += len(drew) - len(present)
        self._drafts |= {seat: own for seat, own in drafts.items() if seat in present}
        if not slots:
            seats.computed[drew] = seats.known[drew] - 1
            return
        starts = {own.seat: own.start for own in plan.prefills if own.drafts and own.seat in present}
        for seat in present & (starts.keys() | drafts.keys()):
            sequence, was_wrong = seats.owners[seat], seats.computed[seat] >= seats.known[seat]
            assert sequence is not None
            slots.settle(sequence, restore=was_wrong)
            if was_wrong:
                seats.computed[seat] = starts[seat]
            if (was_wrong or seat in drafts) and sequence not in self.prefilling:
                self.prefilling[sequence], seats.decodes_to[seat] = None, 0
                self._users[sequence.prompt] += 1

    def _turn_pages(self, seats: np.ndarray, positions: np.ndarray) -> None:
        """Give a new page to decoding sequences that have filled their last."""
        self.seats.make_room(int(positions.max()) + PAGE)
        for seat, position in zip(seats.tolist(), positions.tolist(), strict=True):
            if sequence := self.seats.owners[seat]:  # unless it gave way to one before it
                self._grow(sequence, position, position + 1, known=position)

    def _grow(self, sequence: Sequence, start: int, stop: int, known: int, images: int = 0) -> bool:
        """False if the sequence had to give way itself."""
        state = self.state
        state.trim(sequence, start, known)
        missing = state.pages.missing(sequence, stop) + images
        while state.pages.pool.available < missing:
            self._preempt(next(reversed(self.running)))
            if sequence.seat < 0:
                return False
        state.grow(sequence, start, stop, known)
        return True

    def _add_prefills(self, budget: int) -> None:
        for sequence in list(self.prefilling):
            if budget > 0 and sequence.seat >= 0:
                budget -= self._add_chunk(sequence, budget)
        # Whoever gave way would only be let in to do so again.
        while budget > 0 and not self._gave_way and (found := self._next_to_admit()):
            self._admit(*found)
            budget -= self._add_chunk(found[0], budget)

    def _add_chunk(self, sequence: Sequence, budget: int) -> int:
        """Returns its number of tokens."""
        seat, state, request = sequence.seat, self.state, sequence.request
        start, known = int(self.seats.computed[seat]), int(self.seats.known[seat])
        if start >= known:
            return 0
        if known - start > budget >= 2 * PAGE and self._another_call_waits(sequence):
            budget //= 2
        for waiting in self.waiting.heads(_CALLS_CONSIDERED if state.slots else 0):
            # It can go on from this one's slots only where a chunk ends.
            sequence.cuts.add(state.common_pages(waiting, sequence, known, start // PAGE) * PAGE)
        stop = state.chunk_end(sequence, start, min(known, start + budget), known)
        images = self.limits.groups.pages_for(0, 0, request.image_rows) if stop == known else 0
        if not self._grow(sequence, start, stop, known, images):
            return 0
        if images:
            state.pages.hold_images(sequence)
        state.publish(sequence, stop, known)
        if sequence.prompt not in self._sent:
            self._sent[sequence.prompt] = number = next(self._prompt_numbers)
            self._plan.prompts[number] = sequence.prompt
        ids, horizon = sequence.tokens[start:stop].tolist(), state.horizon(sequence, known)
        self.seats.computed[seat] = self.ledger.prefilled[request.id] = stop
        drafts = self._take_drafts(sequence, start, known, budget - len(ids)) if stop == known else []
        number = self._sent[sequence.prompt]
        self._plan.prefills.append(
            Prefill(seat, number, ids + drafts, start, horizon, stop == known, len(drafts))
        )
        if stop == known:
            self.seats.make_room(known + PAGE)
            # Images whose keys the cache has no room for stay with their prompt, which goes on in chunks.
            if request.image_rows or not sequence.prompt.image_rows:
                self._start_decoding(sequence, known)
        return stop - start + len(drafts)

    def _start_decoding(self, sequence: Sequence, known: int) -> None:
        del self.prefilling[sequence]
        self._done_with_prompt(sequence)
        self.seats.decodes_to[sequence.seat] = self._last_position(sequence, known)

    def _last_position(self, sequence: Sequence, known: int) -> int:
        """That of the last token that it may draw before it ends, or must be computed again."""
        last = self.seats.limits[sequence.seat] - 1
        is_stable = self.limits.recomputes and known <= self.limits.stable_length
        return int(min(last, self.limits.stable_length) if is_stable else last)

    def _another_call_waits(self, sequence: Sequence) -> bool:
        """Whether a long prompt should leave part of the step to a younger one of another call."""
        younger = list(itertools.dropwhile(lambda other: other is not sequence, self.prefilling))
        if not self._gave_way and (found := self._next_to_admit()):
            younger.append(found[0])
        return any(other.request.call != sequence.request.call for other in younger)

    def _next_to_admit(self) -> tuple[Sequence, int, int] | None:
        """A waiting sequence that there is room for, with what it can reuse."""
        for sequence in self.waiting.heads(_CALLS_CONSIDERED if self.seats.free else 0):
            if self.running and self.state.pages.pool.available < self._pages_to_admit(sequence):
                break
            reused, matched = self.state.reusable(sequence)
            if not self._shares_a_coming_prefix(sequence, reused):
                return sequence, reused, matched
        return None

    def _pages_to_admit(self, sequence: Sequence) -> int:
        """Its own, and the running sequences' next ones, or it would soon be thrown out again."""
        groups, seats, chunk = self.limits.groups, self.seats, self.limits.chunk_tokens
        ahead = [(int(seats.known[own.seat] - seats.computed[own.seat]), own) for own in self.prefilling]
        ahead.append((len(sequence.tokens), sequence))
        needed = sum(groups.pages_for(tokens, chunk, own.request.image_rows) for tokens, own in ahead)
        return needed + len(self.running) * len(groups.windows)

    def _shares_a_coming_prefix(self, sequence: Sequence, reused: int) -> bool:
        """Whether a running prompt is about to compute more of this one's tokens, which it then waits for."""
        for other in self.prefilling:
            common = self.state.common_pages(sequence, other, int(self.seats.known[other.seat]), reused)
            if common > reused and self.seats.computed[other.seat] <= common * PAGE:
                return True
        return False

    def _admit(self, sequence: Sequence, reused: int, matched: int) -> None:
        request, prompt, tokens = sequence.request, sequence.prompt, sequence.tokens
        self.waiting.remove(sequence)
        self.seats.take(sequence, reused * PAGE)
        self.running[sequence] = self.prefilling[sequence] = None
        self.state.start(sequence, len(tokens), reused, matched)
        self.ledger.counts["cached_tokens"] += reused * PAGE
        if self._drafts_in_chunks:
            self._users[prompt] += 1
        sampling, length = request.sampling, len(prompt.ids)
        history = tokens if sampling.has_penalty or sampling.grammar or self.limits.drafts else tokens[:0]
        images = (prompt.axes_at(length)[0] - length, request.image_rows, prompt.image_view()[1])
        stop_ids = request.stop_ids if sampling.min_tokens or sampling.grammar else ()
        drawing = (sampling, request.stream, history, length, stop_ids)
        self._plan.admissions.append(Admission(sequence.seat, *drawing, *images, prompt.adapter))

    def _preempt(self, sequence: Sequence) -> None:
        self._users[sequence.prompt] += 1
        self._unseat(sequence)
        self.waiting.add(sequence, first=True)
        self._gave_way = True

    def _unseat(self, sequence: Sequence) -> None:
        seat = sequence.seat
        self.state.release(sequence, int(self.seats.computed[seat]), int(self.seats.known[seat]))
        self.seats.leave(sequence)
        del self.running[sequence]
        self._drafts.pop(seat, None)
        if self._drafts_in_chunks:
            self._done_with_prompt(sequence)
        if sequence in self.prefilling:
            del self.prefilling[sequence]
            self._done_with_prompt(sequence)

    def _done_with_prompt(self, sequence: Sequence) -> None:
        self._users[sequence.prompt] -= 1
        if not self._users[sequence.prompt]:
            del self._users[sequence.prompt]
