"""Families that keep a slot for each sequence, through all that the engine does with slots."""

import pytest

import zoo
from tests.support.cases.hybrids import CASES
from tests.support.checks import generate
from tests.support.families import tiny
from tests.support.matrix import run
from tests.support.on_ranks import captured_steps, engine_holdings, plan_ahead, slot_bytes
from tests.support.tiny import random_prompts
from tests.training.support import check_training

QUICK = [("qwen3_5_text", 2, 2), ("nemotron_h/one-group-latent-experts", 4, 1)]
RUNS = [
    run(case, *layout, quick=(case, *layout) in QUICK)
    for case in CASES
    for layout in [(2, 2), (1, 3), (4, 1)]
]
LONG, OTHER = random_prompts(53, 20, seed=1)


@pytest.mark.parametrize(("case", "tp", "pp"), RUNS)
def test_prefixes_are_reused_from_snapshots_and_decode_steps_are_captured(load, case, tp, pp):
    reference = tiny(case)
    model = load(reference.folder, tp, pp, chunk_tokens=23)
    assert generate(model, reference, [LONG]) == [0, 58]
    assert all(model._client.call(captured_steps))
    assert generate(model, reference, [LONG]) == [48, 10]
    assert generate(model, reference, [LONG[:50] + OTHER, [7], OTHER[:2]])[0] == 48
    assert generate(model, reference, [OTHER], n=3)[0] == 2 * 16
    # A next turn goes on from the snapshot that was taken while decoding.
    reply = model.generate([OTHER[:9]], max_tokens=26, ignore_eos=True)[0].token_ids
    assert generate(model, reference, [OTHER[:9] + reply + [1, 2]])[0] == 32
    assert not any(model._client.call(engine_holdings))
    planned = zoo.plan(reference.folder, tp, pp, device="cpu").ranks
    assert [rank.sequence_bytes for rank in planned] == model._client.call(slot_bytes)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_slots_stay_right_when_steps_are_planned_ahead(load, case):
    model = load(tiny(case).folder, chunk_tokens=23)
    model._client.call(plan_ahead)
    generate(model, tiny(case), [LONG, OTHER, [7]], max_tokens=20)
    assert generate(model, tiny(case), [LONG])[0] == 48


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_samples_packed_together_leak_no_state_into_each_other(load, case):
    model = load(tiny(case).folder, 1, 3, trainable=True)
    check_training(model, case, microbatch_tokens=4096, activation_checkpointing=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3_5_text", "nemotron_h"])
def test_copies_of_a_key_head_train_as_one_across_replicas(load, case):
    check_training(load(tiny(case).folder, 4, dp=2, trainable=True), case, microbatch_tokens=24)


def test_a_plan_counts_slots_and_pages_on_the_stages_that_have_them():
    ranks = zoo.plan(tiny("lfm2").folder, 1, 3, device="cpu").ranks
    two_rows, keys_and_values = 2 * 48 * 4, 2 * 3 * 8 * 4
    assert [(rank.sequence_bytes, rank.token_bytes) for rank in ranks] == [
        (two_rows, 0),
        (0, keys_and_values),
        (two_rows, 0),
    ]
