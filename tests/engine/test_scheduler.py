"""The scheduler against simulated ranks, where each place and slot records the prefix that wrote it."""

import random
from collections import deque

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo.core.batch import PAGE
from zoo.core.groups import PageGroups
from zoo.core.prompt import Prompt
from zoo.core.state import Paged
from zoo.engine.limits import SchedulerLimits
from zoo.engine.request import EngineRequest
from zoo.engine.sampling.tokens import SampledTokens
from zoo.engine.scheduler import Scheduler
from zoo.engine.state.recurrent import ZEROS


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def alone(request):
    tokens = list(request.prompt.ids)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
    return tokens


def numbered(prompts, max_tokens, calls=None):
    calls = calls or [0] * len(prompts)
    return [
        EngineRequest(number, Prompt(ids), count, stream=str(number), call=call)
        for number, (ids, count, call) in enumerate(zip(prompts, max_tokens, calls, strict=True))
    ]


class Simulation:
    """Knows only what the plans have told it, and the request at each seat by the name of its stream."""

    def __init__(self, requests, limits):
        self.limits, self.scheduler = limits, Scheduler(limits)
        self.texts, self.outputs, self.order = {}, {}, []
        self.places, self.tables, self.slots, self.seated, self.latest, self.prompts = (
            {},
            {},
            {},
            {},
            {},
            set(),
        )
        self.computed = self.most_in_flight = self.most_pages = 0
        self.rng = random.Random(0)
        self.add(requests)

    def add(self, requests):
        for request in requests:
            self.texts[request.id], self.outputs[request.id] = alone(request), []
            self.scheduler.add(request)

    def run(self, between=lambda steps: None, forget_every=None):
        flying, scheduler = deque(), self.scheduler
        for steps in range(1, 20_000):
            while len(flying) < self.limits.stages + self.limits.lookahead and (
                step := scheduler.next_step()
            ):
                flying.append((step, self.compute(step.plan)))
            self.most_in_flight = max(self.most_in_flight, len(flying))
            forgets = forget_every and steps % forget_every == 0 and steps < 100
            for _ in range(len(flying) if forgets else min(len(flying), 1)):
                step, tokens = flying.popleft()
                scheduler.complete(step, tokens)
            report = scheduler.report()
            self.order += report.finished
            for request, token in zip(report.requests, report.ids, strict=True):
                self.outputs[request].append(token)
            if forgets:
                scheduler.forget()
                for held in self.places, self.slots, self.prompts:
                    held.clear()
            between(steps)
            if not scheduler.unfinished and not flying:
                self.compute(scheduler.take_plan())
                return list(self.outputs.values())
        raise AssertionError("the requests did not end")

    def compute(self, plan):
        assert plan.rows <= self.limits.chunk_tokens
        self.computed += plan.rows
        pool = self.scheduler.state.pages.pool
        self.most_pages = max(self.most_pages, pool.capacity - pool.available)
        self.prompts |= plan.prompts.keys()
        self.seated |= {admission.seat: int(admission.stream) for admission in plan.admissions}
        self.tables |= {tuple(entry[:3]): entry[3] for entry in np.reshape(plan.pages, (-1, 4)).tolist()}
        copies = plan.slot_copies.items()
        self.slots |= {target: [] if source == ZEROS else self.slots[source] for target, source in copies}
        assert all(0 <= slot < self.limits.slots and slot != self.limits.seats for slot in self.slots)
        assert {prefill.prompt for prefill in plan.prefills} <= self.prompts
        self.prompts -= set(plan.spent_prompts)
        chunks = [(prefill.seat, prefill.start, prefill.ids) for prefill in plan.prefills]
        texts = {seat: list(self.texts[self.seated[seat]]) for seat, _, _ in chunks}
        texts |= {seat: list(self.texts[self.seated[seat]]) for seat in plan.decodes[0].tolist()}
        is_draft = np.diff(plan.drawing[0], prepend=-1) == 0
        for seat, position, token in plan.drawing[:, is_draft].T.tolist():
            texts[seat][position] = token
        for seat, position, token in plan.decodes.T.tolist():
            chunks.append((seat, position, [self.latest[seat] if self.limits.lookahead else token]))
        for visit in self.write, self.read:
            for seat, start, ids in chunks:
                visit(seat, texts[seat], start, ids)
        rows, ids, drafts = [], [], {}
        for row, (seat, length) in enumerate(zip(*(column.tolist() for column in plan.draws), strict=True)):
            if texts[seat][:length] == (text := self.texts[self.seated[seat]])[:length]:
                rows.append(row)
                ids.append(text[length])
                self.latest[seat] = text[length]
                guesses = (text[length + 1 :] + [0] * 7)[: self.rng.choice([0, 1, 3, 7])]
                drafts[seat] = [token + (self.rng.random() < 0.2) for token in guesses]
        tokens = SampledTokens(
            np.array(ids, np.int64), np.zeros(len(ids), np.float32), rows=np.array(rows, np.int64)
        )
        tokens.drafts = {seat: own for seat, own in drafts.items() if own and self.limits.drafts}
        return tokens

    def place(self, group, seat, position):
        return self.tables[group, seat, position // PAGE], position % PAGE

    def write(self, seat, text, start, ids):
        assert ids == text[start : start + len(ids)]
        for group in range(len(self.limits.groups.windows)):
            for position in range(start, start + len(ids)):
                self.places[self.place(group, seat, position)] = (group, text[: position + 1])
        if self.limits.snapshots is not None:
            assert self.slots[seat] == text[:start]
            self.slots[seat] = text[: start + len(ids)]

    def read(self, seat, text, start, ids):
        for group, window in enumerate(self.limits.groups.windows):
            for position in range(max(start - window + 1, 0) if window else 0, start + len(ids)):
                assert self.places[self.place(group, seat, position)] == (group, text[: position + 1])

    def assert_nothing_is_held(self):
        state, seats = self.scheduler.state, self.scheduler.seats
        assert all(own.pool.available == own.pool.capacity for own in (state.pages, state.slots) if own)
        assert len(seats.free) == self.limits.seats and not self.prompts and not self.scheduler.waiting


def make_limits(windows=(None,), chunk=32, seats=8, snapshots=None, pages=99, **more):
    return SchedulerLimits(PageGroups(tuple(windows)), pages, chunk, seats, snapshots, **more)


prompts = st.builds(
    lambda shared, tail: [1] * shared + tail, st.integers(0, 70), st.lists(st.integers(0, 2), min_size=1)
)
requests = st.lists(st.tuples(prompts, st.integers(1, 40), st.integers(0, 2)), min_size=1, max_size=7).map(
    lambda rows: numbered(*zip(*rows, strict=True))
)
limits = st.fixed_dictionaries(
    {
        "windows": st.lists(st.sampled_from([None, 1, 4, 16, 17, 40]), max_size=3),
        "chunk": st.integers(1, 70),
        "seats": st.integers(1, 8),
        "snapshots": st.sampled_from([None, 0, 1, 2, 20]),
        "stages": st.integers(1, 4),
        "prefix_cache": st.booleans(),
    }
).flatmap(lambda own: st.sampled_from([own, own | {"lookahead": True}, *[own | {"drafts": True}] * 2]))
aborts = st.dictionaries(st.integers(1, 30), st.integers(0, 6), max_size=3)


@settings(max_examples=200)
@given(requests, limits, st.integers(0, 12), st.sampled_from([None, 3, 10]), aborts)
def test_every_query_reads_its_own_prefix_and_nothing_leaks(requests, limits, spare, forget_every, aborts):
    longest = max(len(request.prompt.ids) + request.max_tokens - 1 for request in requests)
    pages = PageGroups(tuple(limits["windows"])).pages_for(longest, limits["chunk"]) + spare
    simulation = Simulation(requests, make_limits(**limits, pages=pages))
    outputs = simulation.run(lambda steps: simulation.scheduler.abort(aborts.get(steps)), forget_every)
    for request, output in zip(requests, outputs, strict=True):
        expected = alone(request)[len(request.prompt.ids) :]
        assert output == (expected[: len(output)] if request.id in aborts.values() else expected)
    simulation.assert_nothing_is_held()


@given(st.sampled_from([None, 9]), st.sampled_from([20, 512]), st.booleans())
def test_requests_with_one_prompt_compute_its_full_pages_once(snapshots, chunk, one_call):
    requests = numbered([[2] * 65] * 5, [1] * 5, None if one_call else range(5))
    simulation = Simulation(requests, make_limits(chunk=chunk, snapshots=snapshots))
    simulation.run()
    assert simulation.computed == 64 + 5


def test_slots_get_a_snapshot_where_prompts_part_and_where_an_output_ends():
    first, second = numbered([[2] * 32 + [tail] * 20 for tail in (0, 1)], [30, 1])
    simulation = Simulation([first, second], make_limits(chunk=512, snapshots=9))
    simulation.run()
    assert simulation.computed == 32 + 2 * 20 + 29
    simulation.computed = 0
    simulation.add([EngineRequest(2, Prompt([*alone(first), 1]), 1, stream="2")])
    simulation.run()
    assert simulation.computed == 83 - 80


@given(st.sampled_from([None, 9]))
def test_right_drafts_spare_steps(snapshots):
    (request,) = numbered([[1]], [60])
    simulation = Simulation([request], make_limits(snapshots=snapshots, drafts=True))
    steps = []
    assert simulation.run(steps.append) == [alone(request)[1:]] and len(steps) < 40


def test_every_stage_has_a_micro_batch():
    simulation = Simulation(numbered([[i % 3] for i in range(8)], [9] * 8), make_limits(stages=4))
    simulation.run()
    assert simulation.most_in_flight == 4


def test_with_lookahead_a_lone_sequence_has_its_next_step_planned_while_one_runs():
    simulation = Simulation(numbered([[1]], [9]), make_limits(lookahead=True))
    simulation.run()
    assert (simulation.most_in_flight, simulation.computed) == (2, 9)


def test_a_window_frees_the_pages_that_have_left_it():
    (request,) = numbered([[0, 1, 2] * 100], [200])
    simulation = Simulation([request], make_limits([20], chunk=16))
    assert simulation.run() == [alone(request)[300:]]
    assert simulation.most_pages == 3


def test_a_short_call_passes_a_long_prompt_and_a_long_queue():
    long_prompt = numbered([[0, 1, 2] * 200, [1]], [1, 3], [0, 1])
    long_queue = numbered([[index % 3] for index in range(31)], [9] * 31, [0] * 30 + [1])
    for requests, limits, place in (long_prompt, make_limits(), 0), (long_queue, make_limits(seats=2), 1):
        simulation = Simulation(requests, limits)
        simulation.run()
        assert simulation.order.index(requests[-1].id) == place


def test_a_decode_step_carries_only_the_pages_that_are_new():
    scheduler, sizes = Scheduler(make_limits(chunk=512, pages=999)), []
    for request in numbered([[index] * (100 + index) for index in range(4)], [33] * 4):
        scheduler.add(request)
    while step := scheduler.next_step():
        sizes.append(len(step.plan.pages) // 4)
        assert len(sizes) == 1 or not (step.plan.prefills or step.plan.prompts or step.plan.admissions)
        scheduler.complete(step, SampledTokens(np.zeros(4, np.int64), np.zeros(4, np.float32)))
    assert (sizes[0], max(sizes[1:]), sum(sizes[1:])) == (4 * 7, 1, 4 * 2)


kinds = st.builds(Paged, st.integers(1, 3), st.sampled_from([8, 12]), st.sampled_from([None, 8, 64]))


@given(st.lists(kinds, max_size=30), st.data())
def test_the_blocks_of_a_stage_never_share_a_place_and_a_group_is_of_one_kind(kinds, data):
    cut, named = (
        data.draw(st.integers(0, len(kinds))),
        [(str(layer), kind) for layer, kind in enumerate(kinds)],
    )
    stages = [dict(named[:cut]), dict(named[cut:])]
    groups, seen = PageGroups.arrange(stages), {}
    for stage in stages:
        assert len({groups.places[name] for name in stage}) == len(stage)
    for name, kind in named:
        group, _ = groups.places[name]
        assert groups.windows[group] == kind.window and seen.setdefault(group, kind) == kind
