"""The scheduler against simulated ranks, where each place and state slot records the prefix that wrote it."""

import random
from collections import deque

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.support import make_limits, numbered
from zoo.core.batch import PAGE
from zoo.core.groups import PageGroups
from zoo.core.prompt import Prompt
from zoo.core.state import Paged
from zoo.engine.request import EngineRequest
from zoo.engine.sampling.tokens import SampledTokens
from zoo.engine.scheduler import Scheduler
from zoo.engine.state.recurrent import ZEROS


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def alone(request):
    """All the tokens that the request would have if it ran alone."""
    tokens = list(request.prompt.ids)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
    return tokens


class Simulation:
    """The ranks. They know only what the plans have told them, and a slot's request by its stream's name."""

    def __init__(self, requests, limits):
        self.limits = limits
        self.scheduler = Scheduler(limits)
        self.rng = random.Random(0)
        self.texts = {}  # by request id, all tokens that it would have if it ran alone
        self.outputs = {}
        self.order = []  # the request ids, as they finish

        self.places = {}  # by page and offset, the group and the prefix that wrote there
        self.page_tables = {}  # by group, slot and column
        self.states = {}  # by state slot, the prefix that it has seen
        self.request_in_slot = {}
        self.latest_token = {}  # by slot
        self.prompts = set()

        self.computed = 0
        self.most_in_flight = 0
        self.most_pages = 0
        self.add(requests)

    def add(self, requests):
        for request in requests:
            self.texts[request.id] = alone(request)
            self.outputs[request.id] = []
            self.scheduler.add(request)

    def run(self, between=lambda steps: None, forget_every=None):
        scheduler = self.scheduler
        in_flight = deque()
        for steps in range(1, 20_000):
            while len(in_flight) < self.limits.stages + self.limits.lookahead:
                step = scheduler.next_step()
                if step is None:
                    break
                in_flight.append((step, self.compute(step.plan)))
            self.most_in_flight = max(self.most_in_flight, len(in_flight))

            forgets = forget_every and steps % forget_every == 0 and steps < 100
            completed_count = len(in_flight) if forgets else min(len(in_flight), 1)
            for _ in range(completed_count):
                scheduler.complete(*in_flight.popleft())
            report = scheduler.report()
            self.order += report.finished
            for request_id, token in zip(report.request_ids, report.token_ids, strict=True):
                self.outputs[request_id].append(token)
            if forgets:
                scheduler.forget()
                self.places.clear()
                self.states.clear()
                self.prompts.clear()

            between(steps)
            if not scheduler.unfinished and not in_flight:
                self.compute(scheduler.take_plan())
                return list(self.outputs.values())
        raise AssertionError("the requests did not end")

    def compute(self, plan):
        assert plan.row_count <= self.limits.chunk_tokens
        self.computed += plan.row_count
        pool = self.scheduler.state.pages.pool
        self.most_pages = max(self.most_pages, pool.capacity - pool.available)
        self.apply_updates(plan)

        chunks = [(prefill.slot, prefill.start, prefill.ids) for prefill in plan.prefills]
        for slot, position, token in plan.decodes.T.tolist():
            chunks.append((slot, position, [self.latest_token[slot] if self.limits.lookahead else token]))
        # Each slot's text as this step sees it, with its drafts in place of the true tokens.
        texts = {slot: list(self.text_in(slot)) for slot, _, _ in chunks}
        is_draft = np.diff(plan.sampling_rows[0], prepend=-1) == 0
        for slot, position, token in plan.sampling_rows[:, is_draft].T.tolist():
            texts[slot][position] = token

        for visit in self.write, self.read:
            for slot, start, ids in chunks:
                visit(slot, texts[slot], start, ids)
        return self.sample(plan, texts)

    def apply_updates(self, plan):
        for admission in plan.admissions:
            self.request_in_slot[admission.slot] = int(admission.noise_name)
        for group, slot, column, page in np.reshape(plan.new_pages, (-1, 4)).tolist():
            self.page_tables[group, slot, column] = page
        copies = plan.state_copies.items()
        self.states |= {target: [] if source == ZEROS else self.states[source] for target, source in copies}
        padding_slot = self.limits.sequence_slots
        assert all(0 <= slot < self.limits.state_slots and slot != padding_slot for slot in self.states)
        self.prompts |= plan.new_prompts.keys()
        assert {prefill.prompt_number for prefill in plan.prefills} <= self.prompts
        self.prompts -= set(plan.finished_prompts)

    def sample(self, plan, texts):
        """The true token for each row that follows no wrong draft, and new drafts that are mostly right."""
        rows = []
        ids = []
        drafts = {}
        slots, lengths = plan.sampling_slots_and_lengths
        for row, (slot, length) in enumerate(zip(slots.tolist(), lengths.tolist(), strict=True)):
            true_text = self.text_in(slot)
            if texts[slot][:length] == true_text[:length]:
                rows.append(row)
                ids.append(true_text[length])
                self.latest_token[slot] = true_text[length]
                guesses = (true_text[length + 1 :] + [0] * 7)[: self.rng.choice([0, 1, 3, 7])]
                drafts[slot] = [token + (self.rng.random() < 0.2) for token in guesses]
        logprobs = np.zeros(len(ids), np.float32)
        tokens = SampledTokens(np.array(ids, np.int64), logprobs, rows=np.array(rows, np.int64))
        if self.limits.has_drafts:
            tokens.drafts = {slot: guesses for slot, guesses in drafts.items() if guesses}
        return tokens

    def text_in(self, slot):
        return self.texts[self.request_in_slot[slot]]

    def place(self, group, slot, position):
        return self.page_tables[group, slot, position // PAGE], position % PAGE

    def write(self, slot, text, start, ids):
        assert ids == text[start : start + len(ids)]
        for group in range(len(self.limits.groups.windows)):
            for position in range(start, start + len(ids)):
                self.places[self.place(group, slot, position)] = (group, text[: position + 1])
        if self.limits.has_recurrent_state:
            assert self.states[slot] == text[:start]
            self.states[slot] = text[: start + len(ids)]

    def read(self, slot, text, start, ids):
        for group, window in enumerate(self.limits.groups.windows):
            first_seen = max(start - window + 1, 0) if window else 0
            for position in range(first_seen, start + len(ids)):
                assert self.places[self.place(group, slot, position)] == (group, text[: position + 1])

    def assert_nothing_is_held(self):
        state = self.scheduler.state
        for manager in state.pages, state.recurrent:
            assert manager is None or manager.pool.available == manager.pool.capacity
        assert len(self.scheduler.slots.free) == self.limits.sequence_slots
        assert not self.prompts
        assert not self.scheduler.waiting


prompts = st.builds(
    lambda shared, tail: [1] * shared + tail, st.integers(0, 70), st.lists(st.integers(0, 2), min_size=1)
)
requests = st.lists(st.tuples(prompts, st.integers(1, 40), st.integers(0, 2)), min_size=1, max_size=7).map(
    lambda rows: numbered(*zip(*rows, strict=True))
)
MODES = [{}, {"lookahead": True}, {"has_drafts": True}, {"has_drafts": True}]
limits = st.fixed_dictionaries(
    {
        "windows": st.lists(st.sampled_from([None, 1, 4, 16, 17, 40]), max_size=3),
        "chunk": st.integers(1, 70),
        "slots": st.integers(1, 8),
        "snapshots": st.sampled_from([None, 0, 1, 2, 20]),
        "stages": st.integers(1, 4),
        "prefix_cache": st.booleans(),
    }
).flatmap(lambda base: st.sampled_from([base | mode for mode in MODES]))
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


def test_recurrent_state_gets_a_snapshot_where_prompts_part_and_where_an_output_ends():
    first, second = numbered([[2] * 32 + [tail] * 20 for tail in (0, 1)], [30, 1])
    simulation = Simulation([first, second], make_limits(chunk=512, snapshots=9))
    simulation.run()
    assert simulation.computed == 32 + 2 * 20 + 29
    simulation.computed = 0
    simulation.add([EngineRequest(2, Prompt([*alone(first), 1]), 1, noise_name="2")])
    simulation.run()
    assert simulation.computed == 83 - 80


@given(st.sampled_from([None, 9]))
def test_right_drafts_spare_steps(snapshots):
    (request,) = numbered([[1]], [60])
    simulation = Simulation([request], make_limits(snapshots=snapshots, has_drafts=True))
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
    for requests, limits, place in (long_prompt, make_limits(), 0), (long_queue, make_limits(slots=2), 1):
        simulation = Simulation(requests, limits)
        simulation.run()
        assert simulation.order.index(requests[-1].id) == place


def test_a_decode_step_carries_only_the_pages_that_are_new():
    scheduler = Scheduler(make_limits(chunk=512, pages=999))
    sizes = []
    for request in numbered([[index] * (100 + index) for index in range(4)], [33] * 4):
        scheduler.add(request)
    while step := scheduler.next_step():
        sizes.append(len(step.plan.new_pages) // 4)
        assert len(sizes) == 1 or not (step.plan.prefills or step.plan.new_prompts or step.plan.admissions)
        scheduler.complete(step, SampledTokens(np.zeros(4, np.int64), np.zeros(4, np.float32)))
    assert (sizes[0], max(sizes[1:]), sum(sizes[1:])) == (4 * 7, 1, 4 * 2)


kinds = st.builds(Paged, st.integers(1, 3), st.sampled_from([8, 12]), st.sampled_from([None, 8, 64]))


@given(st.lists(kinds, max_size=30), st.data())
def test_the_blocks_of_a_stage_never_share_a_place_and_a_group_is_of_one_kind(kinds, data):
    cut = data.draw(st.integers(0, len(kinds)))
    named = [(str(layer), kind) for layer, kind in enumerate(kinds)]
    stages = [dict(named[:cut]), dict(named[cut:])]
    groups = PageGroups.arrange(stages)
    seen = {}
    for stage in stages:
        assert len({groups.places[name] for name in stage}) == len(stage)
    for name, kind in named:
        group, _ = groups.places[name]
        assert groups.windows[group] == kind.window and seen.setdefault(group, kind) == kind
