"""Experts that trade tokens between GPUs."""

import pytest

from tests.support.checks import check, generate
from tests.support.exact import assert_same_bits
from tests.support.families import tiny
from tests.support.gpus import INTERPRETED, REAL
from tests.support.on_ranks import captured_steps
from tests.training.support import check_training

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shared", [False, True])
def test_replicas_trade_in_generation_and_training(gpus, shared):
    reference = tiny("gpt_oss")
    model = gpus.load(reference.folder, dp=2, shared=shared, expert_parallel=2, trainable=True)
    check(model, reference)
    generate(model, reference, [[5, 9, 2]])  # one replica is idle
    assert not any(model._client.call(captured_steps))
    check_training(model, "gpt_oss", microbatch_tokens=24, activation_checkpointing=True)


def test_experts_within_tp_are_captured_in_generation_and_trade_in_training(gpus):
    reference = tiny("olmoe/one")
    model = gpus.load(reference.folder, 2, expert_parallel=True, trainable=True)
    check(model, reference)
    assert all(model._client.call(captured_steps))
    check_training(model, "olmoe/one")


@pytest.mark.parametrize("gpus", [REAL, INTERPRETED], indirect=True)
def test_a_trade_keeps_exact_bits(gpus):
    options = {"exact": True, "dtype": "bfloat16"}
    folder = tiny("gpt_oss").folder
    alone = gpus.load(folder, **options)
    other = gpus.load(folder, dp=2, shared=True, expert_parallel=2, trainable=True, **options)
    assert_same_bits(alone, other, 0, lengths=(9,), max_tokens=2)
