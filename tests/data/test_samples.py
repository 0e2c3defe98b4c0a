"""Every field of a sample is followed, harmless, or named."""

import numpy as np
import pytest
import torch
import transformers

import zoo
from tests.models.vision import support as vision
from tests.support.encoders import encoder
from tests.support.families import tiny
from tests.support.tiny import assert_close, random_prompts, saved
from tests.training.support import assert_gradients, gradients, mean_loss, reference

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

A, B = random_prompts(3, 4)
APART = [{"input_ids": ids, "labels": ids} for ids in (A, B)]
PACKED = {"input_ids": A + B, "labels": [-100, *A[1:], -100, *B[1:]]}
POSITIONS = [0, 1, 2, 0, 1, 2, 3]


@pytest.fixture(scope="module")
def model():
    """Its positions are learnt, so they count for more than their differences."""
    with zoo.load(tiny("gpt2").folder, device="cpu", trainable=True) as loaded:
        yield loaded


def flattened():
    options = {"return_flash_attn_kwargs": True, "return_seq_idx": True}
    return transformers.DataCollatorWithFlattening(**options)(APART)


def padded(sample, left, right):
    fill = {"input_ids": 0, "labels": -100, "attention_mask": 0, "position_ids": 1}
    sample = {"attention_mask": [1] * len(sample["input_ids"])} | sample
    return {key: [fill[key]] * left + values + [fill[key]] * right for key, values in sample.items()}


@pytest.mark.parametrize(
    "sample",
    [
        PACKED | {"position_ids": POSITIONS},
        PACKED | {"attention_mask": [1, 1, 1, 2, 2, 2, 2]},
        PACKED | {"seq_lengths": [3, 4], "id": 7, "source": "wiki", "length": 7},
        PACKED | {"seq_idx": [0, 0, 0, 1, 1, 1, 1]},
        PACKED | {"cu_seqlens": [0, 3, 7]},
        PACKED | {"cu_seq_lens_q": torch.tensor([0, 3, 7])},
        padded(PACKED | {"position_ids": POSITIONS}, 2, 1),
        {"input_ids": A + B, "position_ids": POSITIONS, "shift_labels": [*A[1:], -100, *B[1:], -100]},
        PACKED | {"labels": A + B, "position_ids": POSITIONS, "loss_mask": [1, 1, 1, 0, 1, 1, 1]},
        flattened,
    ],
)
def test_packed_documents_do_not_see_each_other(model, sample):
    sample = sample() if callable(sample) else sample
    assert_close(model.evaluate([sample]), mean_loss(tiny("gpt2").model, APART).item())
    # The third token is the first document's last, and what it predicts is masked in the labels.
    summed = model.evaluate([sample], loss=lambda out, _: -out.logprobs[[0, 1, 3, 4, 5]].mean())
    assert_close(summed, mean_loss(tiny("gpt2").model, APART).item())


def test_packed_documents_have_the_gradients_and_logprobs_of_transformers(load):
    expected = reference("llama")
    model = load(tiny("llama").folder, 2, 2, trainable=True)
    sample = {"input_ids": A + B, "labels": A + B, "position_ids": POSITIONS}
    loss = expected(**{key: torch.tensor([row]) for key, row in sample.items()}, use_cache=False).loss
    loss.backward()
    assert_close(model.forward_backward([sample]), loss.item())
    assert_gradients(model, gradients(expected))
    assert_close(model.evaluate([sample], loss=lambda out, _: -out.logprobs.sum() / 6), loss.item())


def test_the_length_limit_is_for_each_document(model):
    (ids,) = random_prompts(100)
    packed = {"input_ids": ids * 2, "labels": [*ids, -100, *ids[1:]], "seq_lengths": [100, 100]}
    assert_close(model.evaluate([packed]), model.evaluate([{"input_ids": ids, "labels": ids}]))


def test_positions_that_come_to_the_models_own_are_taken(load):
    rotary = load(tiny("llama").folder, trainable=True)
    assert rotary.evaluate([APART[0] | {"position_ids": [5, 6, 7]}]) == rotary.evaluate(APART[:1])
    checkpoint = saved(encoder("roberta", transformers.AutoModelForSequenceClassification))
    roberta = load(checkpoint.folder, trainable=True)
    first = checkpoint.model.config.pad_token_id + 1
    sample = {"input_ids": [5, 6, 7], "position_ids": [first, first + 1, first + 2]}
    expected = checkpoint.model(**{key: torch.tensor([row]) for key, row in sample.items()}).logits.sum()
    assert_close(roberta.evaluate([sample], loss=lambda out, _: out.values[0].sum()), expected.item())


def test_positions_in_three_axes_must_be_those_of_the_images(load):
    checkpoint = vision.tiny("qwen2_vl")
    sample = next(dict(inputs) for inputs in vision.mixed("qwen2_vl") if "image_grid_thw" in inputs)
    model = load(checkpoint.folder, trainable=True)
    ids = sample["input_ids"]
    sample["labels"] = ids.masked_fill(ids >= vision.IMAGE, -100)
    positions, _ = checkpoint.model.model.get_rope_index(
        ids, mm_token_type_ids=(ids == vision.IMAGE).int(), image_grid_thw=sample["image_grid_thw"]
    )
    assert model.evaluate([sample | {"position_ids": positions}]) == model.evaluate([sample])
    for wrong in (positions.flip(0), torch.arange(ids.numel())):
        with pytest.raises(ValueError, match="position_ids of sample 0"):
            model.evaluate([sample | {"position_ids": wrong}])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"position_ids": [1, 2, 3, 4, 5, 6, 7]}, "position_ids of sample 0 must count up from 0"),
        ({"position_ids": [0, 1, 2, 5, 6, 7, 8]}, "position_ids of sample 0 must count up"),
        ({"position_ids": [POSITIONS] * 3}, "position_ids of sample 0 are not those"),
        ({"position_ids": [0, 1]}, r"7 tokens, but position_ids of shape \[2\]"),
        ({"position_ids": POSITIONS, "seq_lengths": [4, 3]}, "different documents"),
        ({"seq_lengths": [4, 4]}, "seq_lengths of sample 0 do not add up"),
        ({"attention_mask": torch.ones(1, 1, 7, 7)}, r"attention_mask of shape \[1, 1, 7, 7\]"),
        ({"loss_mask": [0.5] * 7}, "loss_mask of sample 0 must be whole numbers"),
        ({"loss_mask": [2] * 7}, "must be 0 or 1"),
        ({"pixel_values": torch.ones(1, 3, 4, 4)}, "has pixel_values, which GPT2LMHeadModel does not take"),
    ],
)
def test_a_field_that_cannot_be_followed_is_refused_by_name(model, fields, message):
    with pytest.raises(ValueError, match=message):
        model.evaluate([PACKED | fields])
    if "loss_mask" not in fields:  # which a loss function follows in its own way
        with pytest.raises(ValueError, match=message):
            model.evaluate([PACKED | fields], loss=lambda out, _: out.logprobs.sum())


def test_numbers_that_only_a_loss_function_could_read_are_refused_under_the_default_loss(model):
    samples = [sample | {"weight": 2.0, "advantages": [1.0], "source": "wiki"} for sample in APART]
    with pytest.raises(ValueError, match="sample 0 has advantages, weight, which the default loss does not"):
        model.evaluate(samples)
    assert model.evaluate(samples, loss=lambda _, sample: sample["weight"]) == 4


@pytest.mark.parametrize(("left", "right"), [(0, 2), (2, 0), (1, 1), (1, 0)])
def test_a_padded_samples_fields_line_up_with_out(model, left, right):
    sample = padded(APART[1], left, right)
    seen = []
    tokens = sample["input_ids"]
    sample |= {"targets": torch.tensor(tokens[1:]), "batched": np.array([tokens]), "name": "abcdef", "n": 6}
    model.evaluate([sample], loss=lambda out, fields: seen.append((out.logprobs, fields)) or 0)
    ((logprobs, fields),) = seen
    assert_close(logprobs, model.logprobs([B])[0])
    as_lists = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in fields.items()}
    unpadded = {"attention_mask": [1] * 4, "targets": B[1:], "batched": [B], "name": "abcdef", "n": 6}
    assert as_lists == APART[1] | unpadded
