"""`expert_parallel=N`: ranks that hold whole experts and trade tokens, within a replica or across several."""

import pytest

from tests.support.checks import check
from tests.support.families import tiny
from tests.training.support import check_training


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("gpt_oss", {"dp": 2, "expert_parallel": 2}),
        ("olmoe/one", {"dp": 3, "expert_parallel": 3}),
        ("glm4_moe", {"tp": 2, "dp": 2, "expert_parallel": 4}),
        ("qwen2_moe", {"pp": 2, "dp": 2, "expert_parallel": 2, "pipeline": "interleaved"}),
    ],
)
def test_inference(load, case, options):
    check(
        load(tiny(case).folder, **options), tiny(case), [[3, 4, 5], [7] * 9, [9] * 9, [1], [4, 5], [8] * 20]
    )


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("case", ["gpt_oss", "olmoe/one"])
def test_training(load, case, checkpointing):
    model = load(tiny(case).folder, 2, expert_parallel=2, trainable=True)
    check_training(model, case, microbatch_tokens=24, activation_checkpointing=checkpointing)
