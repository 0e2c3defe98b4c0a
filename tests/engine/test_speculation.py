"""Drafts change how many steps the tokens take, and nothing else."""

import copy
from functools import cache

import numpy as np
import pytest
import torch

from tests.engine.support import PROMPTS, assert_same_outputs
from tests.support.families import tiny
from tests.support.matrix import run
from tests.support.on_ranks import always_draft
from tests.support.tiny import random_model, saved
from zoo.engine.speculation.ngram import continuation

pytestmark = pytest.mark.filterwarnings("ignore:the draft .* is too large")


@cache
@torch.no_grad()
def likeness(case):
    """A checkpoint that often draws the case's tokens, and often does not."""
    model = copy.deepcopy(tiny(case).model)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.mul_(1 + 0.02 * torch.randn(weight.shape, generator=generator))
    return saved(model).folder


@pytest.mark.parametrize(
    ("case", "draft", "layout"),
    [
        run("gemma3_text", "ngram", {"tp": 2, "pp": 2}, quick=True),
        run("gemma3_text", "checkpoint", {}, quick=True),
        run("lfm2", "checkpoint", {"tp": 2, "pp": 2}, quick=True),
        run("lfm2", "ngram", {"prefix_cache": False, "chunk_tokens": 9}, quick=True),
        run("qwen3_5_text", "checkpoint", {"tp": 2}, quick=False),
        run("nemotron_h", "ngram", {"pp": 2}, quick=False),
        run("llama", "checkpoint", {"pp": 3}, quick=False),
        run("llama", "ngram", {"dp": 2, "cache_bytes": 100_000}, quick=False),
        run("gemma4_text", "checkpoint", {"tp": 3}, quick=False),
        run("mixtral", "ngram", {"kernels": "torch"}, quick=False),
    ],
)
def test_drafts_change_neither_tokens_nor_logprobs(load, case, draft, layout):
    model = load(tiny(case).folder, draft=likeness(case) if draft == "checkpoint" else draft, **layout)
    model._client.call(always_draft)
    assert_same_outputs(model, load(tiny(case).folder))
    stats = model.stats()
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert draft == "ngram" or stats["accepted_tokens"] > stats["generated_tokens"] / 2


@pytest.mark.parametrize("case", ["gemma3_text", "lfm2"])
def test_a_model_drafts_its_own_unseeded_samples_without_a_miss(load, case):
    model = load(tiny(case).folder, draft=tiny(case).folder)
    model._client.call(always_draft)
    for _ in range(2):
        model.generate(PROMPTS, max_tokens=50, temperature=1)
        model.release_cache()
    assert model.stats()["accepted_tokens"] == model.stats()["drafted_tokens"] > 200


def test_drafting_stops_when_it_fails_or_the_batch_is_full_and_resumes_when_it_pays(load):
    model = load(tiny("llama").folder, max_sequences=128, draft="ngram")
    repeating = {"logit_bias": {4: 100}}

    def drafted(prompts, **options):
        before = model.stats()["drafted_tokens"]
        model.generate(prompts, max_tokens=100, **options)
        return model.stats()["drafted_tokens"] - before

    assert drafted([[4] * 3] * 128, **repeating) == 0
    assert drafted([[1]], temperature=100, seed=0) < 10
    assert drafted([[4] * 3], **repeating) > 70


def test_a_draft_model_that_is_mostly_wrong_is_soon_left_out(load):
    other = saved(random_model("llama", num_hidden_layers=1, hidden_size=12, intermediate_size=8))
    model = load(tiny("llama").folder, draft=other.folder)
    model.generate([[1]], max_tokens=120)
    assert 0 < model.stats()["drafted_tokens"] < 60


def test_the_latest_of_the_longest_matches_is_continued():
    assert continuation(np.array([1, 2, 3, 9, 1, 2, 4, 2, 5, 1, 2])) == (2, [4, 2, 5, 1, 2, 4, 2])
    assert continuation(np.array([1, 2])) == (0, [])


def test_a_draft_that_cannot_serve_is_refused_by_name(load):
    other = saved(random_model("llama", vocab_size=50, intermediate_size=8))
    for options, cause in [
        ({"draft": other.folder}, "another vocabulary"),
        ({"draft": "mtp"}, "draft layers"),
        ({"draft": 3}, "draft must be"),
        ({"draft": "ngram", "task": "embed"}, "for generation"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load(tiny("llama").folder, **options)
