"""Context parallelism, whose spans cut through images."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.models.vision.gradients import assert_gradients, backward, labelled
from tests.models.vision.support import CONFIGS, logits_of, mixed, sample, tiny
from tests.support.matrix import run
from tests.support.probes import count_tower_runs, counts
from tests.support.tiny import assert_close

CI = [pytest.mark.ci, pytest.mark.slow]


def check(model, case, **options):
    for logits, inputs in zip(model.logits(mixed(case)), mixed(case), strict=True):
        assert_close(logits, logits_of(tiny(case).model, inputs).detach())
    reference, loss = backward(case)
    assert_close(model.forward_backward(labelled(case), **options), loss)
    assert_gradients(model, reference.named_parameters())


def marks_of(case):
    if case == "mllama":
        return ()
    return CI if case in ("paligemma/2", "gemma3", "qwen3_vl", "gemma4/experts") else pytest.mark.slow


@pytest.mark.parametrize("case", [pytest.param(case, marks=marks_of(case)) for case in CONFIGS])
def test_three_ranks_share_samples_with_images(load, case):
    check(load(tiny(case).folder, cp=3, trainable=True), case)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        pytest.param("mllama", {"pp": 2}, marks=CI),
        pytest.param("qwen3_vl", {"pp": 2}, marks=CI),
        *(run(case, {"tp": 2}, quick=False) for case in ("mllama", "qwen3_5", "gemma4", "paligemma/2")),
    ],
    ids=str,
)
def test_mixed_layouts(load, case, layout):
    model = load(tiny(case).folder, cp=2, trainable=True, **layout)
    check(model, case, microbatch_tokens=30, activation_checkpointing=True)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        pytest.param("llava", {"cp": 3}, marks=CI),
        pytest.param("llava", {"dp": 3}, marks=CI),
        *(run(case, {"cp": 2, "pp": 2}, quick=False) for case in ("mllama", "qwen3_vl", "gemma4")),
    ],
    ids=str,
)
def test_a_tower_learns_alone_though_some_ranks_have_no_image(load, case, layout):
    reference, loss = backward(case)
    model = load(tiny(case).folder, trainable=True, **layout)
    model.optimizer(frozen="^(?!.*vis)")
    assert_close(model.forward_backward(labelled(case), microbatch_tokens=1), loss)
    assert_gradients(model, [(name, x) for name, x in reference.named_parameters() if "vis" in name])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llava", "mllama"])
def test_a_lora_on_the_tower_alone_learns_though_some_ranks_have_no_image(load, tmp_path, case):
    from peft import PeftModel

    lora = {"r": 2, "target_modules": r".*vision.*q_proj", "init_lora_weights": False}
    model = load(tiny(case).folder, cp=3, trainable=True, lora=lora)
    model.save(tmp_path)
    reference = PeftModel.from_pretrained(copy.deepcopy(tiny(case).model), tmp_path, is_trainable=True).eval()
    inputs = sample(case, 1, "image", 90)
    labels = inputs["input_ids"].masked_fill(torch.arange(inputs["input_ids"].shape[1]) < 20, -100)
    loss = F.cross_entropy(logits_of(reference, inputs)[:-1], labels[0, 1:])
    loss.backward()
    # The second micro-batch gives two ranks a filler.
    samples = [inputs | {"labels": labels}, {"input_ids": [3], "labels": [3]}]
    assert_close(model.forward_backward(samples, microbatch_tokens=1), loss.item())
    assert_gradients(model, reference.named_parameters())


@pytest.mark.parametrize(
    ("case", "parts", "runs"),
    [
        # The spans are 8 tokens each, of the ranks 0, 1, 2, 2, 1 and 0.
        pytest.param("llava", (15, "image", 17), [0, 1, 1], marks=CI),
        pytest.param("llava", (12, "image", 1, "image", 3), [1, 2, 2], marks=CI),
        # A token sees the latest image, and the last token sees both.
        pytest.param("mllama", ("image", 42, "image", 4), [2, 1, 1], marks=CI),
    ],
    ids=str,
)
def test_a_rank_runs_the_tower_once_for_each_image_that_its_tokens_need(load, case, parts, runs):
    model = load(tiny(case).folder, cp=3)
    model._client.call(count_tower_runs)
    inputs = sample(case, *parts)
    assert_close(model.logits([inputs])[0], logits_of(tiny(case).model, inputs).detach())
    assert [count["tower"] for count in model._client.call(counts)] == runs
