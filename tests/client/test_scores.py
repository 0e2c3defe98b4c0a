"""Which token gives a prompt its score, against transformers."""

import warnings

import pytest
import torch
import transformers

from tests.support.families import LLAMA
from tests.support.tiny import assert_close, random_model, saved

PROMPTS = [[1, 7, 2, 7, 7], [1, 2], [7, 7], [1, 7, 2]]


@pytest.fixture(scope="module")
def reference():
    auto = transformers.AutoModelForSequenceClassification
    return saved(random_model("llama", auto, **LLAMA, pad_token_id=7))


def scores_of(reference):
    return torch.stack([reference.logits(ids) for ids in PROMPTS])


def test_score_skips_final_padding_unless_told_not_to(load, reference):
    model = load(reference.folder)
    last = torch.stack([values[-1] for values in model.values(PROMPTS)])
    with warnings.catch_warnings(action="error"):
        assert_close(model.score(PROMPTS), scores_of(reference))
        assert_close(model.score(PROMPTS, skip_padding=True), scores_of(reference))
        assert_close(model.score(PROMPTS, skip_padding=False), last)


def test_a_loss_is_given_the_same_scores(load, reference):
    model = load(reference.folder, trainable=True)
    samples = [{"input_ids": ids} for ids in PROMPTS]
    model.evaluate(samples, loss=lambda out, sample: (out.score.sum(), {"score": out.score}))
    assert_close(torch.stack([own["score"] for own in model.outputs]), scores_of(reference))


def test_embeddings_in_place_of_ids_are_never_padding(load, reference):
    embeds = reference.model.get_input_embeddings().weight.detach()[PROMPTS[0]]
    with torch.no_grad():
        expected = reference.model(inputs_embeds=embeds[None]).logits
    assert_close(load(reference.folder).score([{"inputs_embeds": embeds}]), expected)
