"""The one routine that every text family goes through."""

import pytest
import torch

from tests.families import CASES, tiny
from tests.tiny import assert_close, random_prompts
from zoo import registry

# 6 heads in 3 KV groups, over 3 layers: (3, 1) divides, (2, 2) does not, and (4, 1) copies a KV head.
LAYOUTS = [(1, 1), (3, 1), (2, 2), (4, 1)]
PROMPTS = random_prompts(1, 7, 37)


def check(model, reference):
    for logits, ids in zip(model.logits(PROMPTS), PROMPTS, strict=True):
        assert_close(logits, reference.logits(ids))
    outputs = model.generate(PROMPTS, max_tokens=8, temperature=0, ignore_eos=True)
    for output, ids in zip(outputs, PROMPTS, strict=True):
        # One pass of the reference over the result checks every cached step of ours.
        expected = reference.logits(ids + output.token_ids)[len(ids) - 1 : -1].log_softmax(-1).max(-1)
        assert output.token_ids == expected.indices.tolist()
        assert_close(torch.tensor(output.logprobs), expected.values)


@pytest.mark.parametrize(("tp", "pp"), LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_logits_and_cached_decoding_match_transformers(load, case, tp, pp):
    check(load(tiny(case).folder, tp, pp, chunk_tokens=16), tiny(case))


@pytest.mark.parametrize("case", CASES)
def test_the_plain_kernels_match_transformers(load, case):
    check(load(tiny(case).folder, kernels="torch"), tiny(case))


def test_every_text_family_has_a_case():
    built_in = [family for family in registry.families() if family.__module__.startswith("zoo.models.")]
    text = [family for family in built_in if "generate" in family.tasks and not family.sees_images]
    assert {family.model_type for family in text} == {case.split("/")[0] for case in CASES}
