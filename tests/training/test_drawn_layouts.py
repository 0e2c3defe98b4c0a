"""Every axis and option of training, combined at random, since most faults lie where two of them meet."""

import random
from itertools import product

import pytest
import torch

from parallel.mesh import PIPELINES
from tests.support.families import CASES, tiny
from tests.support.tiny import assert_close
from tests.training.support import SAMPLES, check_training, logits_of, reference

pytestmark = pytest.mark.slow

GRIDS = [
    grid for grid in product((1, 2, 3), (1, 2, 3), (1, 2), (1, 2, 3)) if torch.tensor(grid).prod() in (4, 6)
]


def drawn_options(case, rng):
    tp, cp, pp, dp = rng.choice(GRIDS)
    options = {"tp": tp, "cp": cp, "pp": pp, "dp": dp, "pipeline": rng.choice(PIPELINES)}
    if has_experts(case):
        stage_size = tp * cp * dp
        options["expert_parallel"] = rng.choice([n for n in range(1, stage_size + 1) if stage_size % n == 0])
    return options


def has_experts(case):
    return any("expert" in name for name, _ in tiny(case).model.named_parameters())


@pytest.mark.parametrize("case", CASES)
def test_training_scoring_and_a_save_match_transformers(load, tmp_path, case):
    rng = random.Random(case)
    options = drawn_options(case, rng)
    call = {"microbatch_tokens": rng.choice([1, 14, 4096]), "activation_checkpointing": rng.random() < 0.5}
    print(options, call)
    model = load(tiny(case).folder, trainable=True, **options)

    with torch.no_grad():
        expected = [logits_of(reference(case), sample) for sample in SAMPLES]
    prompts = [sample["input_ids"] for sample in SAMPLES]
    assert_close(model.logits(prompts), expected)
    outputs = model.generate(prompts, max_tokens=2, temperature=0, ignore_eos=True)
    assert [output.token_ids[0] for output in outputs] == [int(logits[-1].argmax()) for logits in expected]

    check_training(model, case, **call)
    model.save(tmp_path, wait=False).result()
    assert_close(load(tmp_path).logits(prompts), model.logits(prompts))
