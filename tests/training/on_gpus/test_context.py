"""Context parallelism on GPUs. Its kernels have their own tests, in tests/kernels/test_spans.py."""

import pytest

from tests.support.exact import assert_same_bits
from tests.support.families import tiny
from tests.support.gpus import INTERPRETED, REAL
from tests.support.tiny import assert_close, random_prompts
from tests.training.support import check_training

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("case", "pp"), [("llama", 1), ("gpt_oss", 1), ("baichuan", 1), ("gemma4_text", 2)])
def test_gpus_that_share_a_sample_match_transformers(gpus, case, pp):
    model = gpus.load(tiny(case).folder, pp=pp, cp=2, trainable=True)
    prompts = random_prompts(1, 37)
    assert_close(model.logits(prompts), [tiny(case).logits(ids) for ids in prompts])
    check_training(model, case, microbatch_tokens=12, activation_checkpointing=case == "llama")


@pytest.mark.parametrize("gpus", [REAL, INTERPRETED], indirect=True)
def test_exact_bits_are_those_of_one_gpu(gpus):
    options = {"exact": True, "dtype": "bfloat16"}
    alone = gpus.load(tiny("mistral").folder, **options)
    shared = gpus.load(tiny("mistral").folder, cp=2, shared=True, trainable=True, **options)
    assert_same_bits(alone, shared, 0, lengths=(18,), max_tokens=2)
