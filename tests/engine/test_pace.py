"""How a pipeline's prompts and decoding sequences are divided into steps."""

from dataclasses import replace

import pytest

from parallel.mesh import Mesh
from tests.engine.support import assert_same_outputs, make_limits, numbered
from tests.support import checks
from tests.support.families import tiny
from tests.support.on_ranks import always_draft, engine_holdings
from tests.support.tiny import random_prompts
from tests.support.traces import spans_in
from zoo.engine.pace import Pace, StepCosts
from zoo.engine.scheduler import Scheduler

COSTS = StepCosts(stages=2, per_key={None: 1 / 1000})


def chunks_of(length, costs):
    scheduler = Scheduler(make_limits(chunk=512, pages=999, stages=costs.stages), costs)
    scheduler.add(numbered([[1] * length], [1])[0])
    chunks = []
    while step := scheduler.next_step():
        (prefill,) = step.plan.prefills
        chunks.append((prefill.start, prefill.start + len(prefill.ids)))
    return chunks


def test_a_long_prompt_goes_in_chunks_of_equal_cost_that_need_not_wait_for_each_other():
    chunks = chunks_of(4000, COSTS)
    assert chunks[-1][1] == 4000
    costs = [COSTS.of_chunk(*chunk) for chunk in chunks[:-1]]
    assert max(costs) < 1.3 * min(costs)
    (first_start, first_stop), *_, (last_start, last_stop), _ = chunks
    assert first_stop - first_start > 3 * (last_stop - last_start)


def test_a_lone_stage_takes_full_chunks_and_a_short_prompt_is_not_cut():
    assert chunks_of(1100, replace(COSTS, stages=1)) == [(0, 512), (512, 1024), (1024, 1100)]
    assert chunks_of(50, COSTS) == [(0, 50)]


def test_attention_is_costed_by_its_heads_and_windows(load):
    model = load(tiny("gemma3_text").folder)
    config = tiny("gemma3_text").model.config
    mesh = Mesh.unconnected(model.blueprint.layout)
    per_key = StepCosts.of(model.blueprint, mesh, on_gpus=False).per_key
    layer_weights = sum(weight.numel() for weight in tiny("gemma3_text").model.model.layers.parameters())
    for window, kind in (None, "full_attention"), (config.sliding_window, "sliding_attention"):
        values = 2 * config.num_attention_heads * config.head_dim * config.layer_types.count(kind)
        assert per_key[window] == pytest.approx(values / layer_weights, rel=0.01)


@pytest.mark.parametrize(
    ("delay", "sequences", "expected"),
    [(0, 32, 2), (0.001, 32, 2), (0.02, 32, 3), (0.1, 32, 11), (0.1, 2, 2)],
)
def test_a_slow_link_gets_as_many_more_steps_as_pay(delay, sequences, expected):
    pace = Pace(replace(COSTS, delay_seconds=delay))
    assert pace.microbatch_count(sequences) == 2  # no step has been timed yet
    # A row takes each stage 1 ms. The second step has also waited behind another.
    for waited in 0, 0.05:
        pace.time_decode_step(16, 2 * 0.001 * (COSTS.fixed + 16) + delay + waited)
    assert pace.microbatch_count(sequences) == expected


def test_sequences_that_start_at_different_times_settle_into_one_step_for_each_stage(load, tmp_path):
    model = load(tiny("llama").folder, 1, 2, chunk_tokens=16)
    with model.trace(tmp_path / "trace.json"):
        model.generate(random_prompts(*[9] * 12), max_tokens=40, ignore_eos=True)
    rows = [
        span["args"]["tokens"] for span in spans_in(tmp_path / "trace.json", 0) if span["name"] == "decode"
    ]
    assert set(rows[10:40]) == {6}


@pytest.mark.parametrize("case", ["gemma3_text", "lfm2"])
def test_steps_between_the_laps_of_another_leave_its_pages_and_states_alone(load, case):
    def crowd(runtime):
        engine = runtime.engine
        engine.limits = replace(engine.limits, pages=engine.limits.groups.pages_for(64, 8) + 3)
        engine._clear()

    model = load(tiny(case).folder, 1, 2, pipeline="interleaved", chunk_tokens=8)
    model._client.call(crowd)
    prompts = random_prompts(3, 35, 21)
    checks.generate(model, tiny(case), prompts, max_tokens=25, n=2)
    assert model.stats()["cached_tokens"]
    assert not any(model._client.call(engine_holdings))


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("case", ["llama", "lfm2"])
def test_drafts_change_nothing_with_two_ranges(load, case):
    model = load(tiny(case).folder, 1, 2, pipeline="zero-bubble", draft="ngram")
    model._client.call(always_draft)
    assert_same_outputs(model, load(tiny(case).folder))
    assert model.stats()["accepted_tokens"]
