"""No token is trained on a label that it can see."""

import pytest
import torch

import zoo
from tests.models.vision.support import IMAGE, logits_of, sample, tiny
from tests.support.tiny import assert_close


@pytest.fixture(scope="module")
def paligemma():
    with zoo.load(tiny("paligemma").folder, device="cpu", trainable=True) as loaded:
        yield loaded


def answered():
    """A sample whose last four tokens are the answer, and its `token_type_ids` apart from it."""
    inputs = sample("paligemma", "image", 7)
    ids = inputs["input_ids"]
    types = (torch.arange(ids.shape[1]) >= ids.shape[1] - 4).long()[None]
    labels = ids.masked_fill(types == 0, -100)
    return {"input_ids": ids, "pixel_values": inputs["pixel_values"], "labels": labels}, types


def answer_loss(out, _):
    return -out.logprobs[-4:].mean()


@torch.no_grad()
def test_the_prefix_ends_at_the_first_label_under_any_loss(paligemma):
    given, types = answered()
    inputs = {"input_ids": given["input_ids"], "pixel_values": given["pixel_values"], "token_type_ids": types}
    logits = logits_of(tiny("paligemma").model, inputs)
    expected = torch.nn.functional.cross_entropy(logits[:-1], given["labels"][0, 1:]).item()
    padded = given | {key: torch.nn.functional.pad(given[key], (2, 0)) for key in ("input_ids", "labels")}
    padded["attention_mask"] = [0, 0] + [1] * types.numel()
    by_mask = given | {"labels": given["input_ids"], "completion_mask": types}
    for same in (given, padded, by_mask, given | inputs):
        assert_close(paligemma.evaluate([same]), expected)
        assert_close(paligemma.evaluate([same], loss=answer_loss), expected)
    assert_close(paligemma.evaluate([inputs], loss=answer_loss), expected)


def test_a_sample_that_would_see_its_answer_is_refused(paligemma):
    given, types = answered()
    everything = given["input_ids"].masked_fill(given["input_ids"] == IMAGE, -100)
    with pytest.raises(ValueError, match="sample 0 has a label for token .* can see"):
        paligemma.evaluate([given | {"token_type_ids": types, "labels": everything}])
    with pytest.raises(ValueError, match="sample 0 has a label for token 1, .* image"):
        paligemma.evaluate([given | {"labels": given["input_ids"]}])
    with pytest.raises(ValueError, match="all of sample 0 is a prefix.* token_type_ids"):
        paligemma.evaluate([given | {"labels": None}], loss=answer_loss)
    with pytest.raises(ValueError, match="all of prompt 0 is a prefix.* token_type_ids"):
        paligemma.logprobs([given | {"labels": None}])


def test_a_record_keeps_its_prefix(paligemma):
    record = {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8], "token_type_ids": [0, 0, 1, 1]}
    assert paligemma.samples([record]) == [record]


def test_a_label_within_an_image_that_sees_all_of_itself_is_refused(load):
    inputs = sample("gemma3", 2, "image", 3)
    with pytest.raises(ValueError, match="sample 0 has a label for token .* mask such labels"):
        load(tiny("gemma3").folder, trainable=True).evaluate([inputs | {"labels": inputs["input_ids"]}])


@pytest.mark.parametrize(
    ("arch", "config"), [("llama", {"is_causal": False}), ("gemma2", {"use_bidirectional_attention": True})]
)
def test_a_model_that_sees_both_ways_has_no_next_token_loss(load, arch, config):
    with pytest.raises(ValueError, match="cannot be 'generate'"):
        load(arch, config=config, trainable=True, task="generate")
