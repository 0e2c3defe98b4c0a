"""A config's `output_router_logits` does to the default loss what it does to transformers'."""

import copy

import pytest
import torch

from tests.models.vision import support as vision
from tests.support.families import tiny
from tests.support.matrix import run
from tests.support.tiny import assert_close, saved
from tests.training.support import SAMPLES, assert_gradients, gradients, mean_loss, reference

SAMPLE = SAMPLES[3]
ASKING = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
BALANCED = ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss", "minimax_m2", "qwen3_next"]
BALANCED += ["qwen3_5_moe_text", "deepseek_v4"]
UNBALANCED = ["llama", "glm4_moe", "deepseek_v3", "lfm2_moe", "nemotron_h"]


def transformers_loss(model):
    return model(**{name: torch.tensor([values]) for name, values in SAMPLE.items()}).loss


def asking(case):
    """A checkpoint whose config asks for the balancing loss, as transformers opens it."""
    model = reference(case)
    model.config.update(ASKING)
    folder = saved(model).folder
    return folder, type(model).from_pretrained(folder, attn_implementation="eager")


@pytest.mark.parametrize(
    "case", [run(case, quick=case in ("mixtral", "glm4_moe", "llama")) for case in BALANCED + UNBALANCED]
)
def test_the_default_loss_is_that_of_transformers(load, case):
    folder, expected = asking(case)
    loss = transformers_loss(expected)
    loss.backward()
    model = load(folder, trainable=True)
    assert_close(model.evaluate([SAMPLE]), loss.item())
    assert_close(model.forward_backward([SAMPLE]), loss.item())
    assert ("router_loss" in model.metrics) == (case in BALANCED)
    if case == "mixtral":
        assert_gradients(model, gradients(expected, case))


def test_a_weight_or_a_loss_of_the_callers_wins(load):
    folder, expected = asking("mixtral")
    plain = mean_loss(expected, [SAMPLE]).item()
    imbalance = (transformers_loss(expected).item() - plain) / 0.5
    model = load(folder, trainable=True)
    assert_close(model.evaluate([SAMPLE], router_loss=0), plain)
    assert_close(model.evaluate([SAMPLE], router_loss=0.1), plain + 0.1 * imbalance)
    assert model.evaluate([SAMPLE], loss=lambda out, _: 0) == 0
    assert_close(load(tiny("mixtral").folder, trainable=True).evaluate([SAMPLE]), plain)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3_vl_moe", "qwen3_5_moe"])
@pytest.mark.parametrize("section", ["outer", "text"])
def test_a_vision_model_follows_the_section_that_transformers_follows(load, case, section):
    original = copy.deepcopy(vision.tiny(case).model)
    (original.config.text_config if section == "text" else original.config).update(ASKING)
    folder = saved(original).folder
    expected = type(original).from_pretrained(folder, attn_implementation="eager")
    ids = [5, 17, 9, 4, 33]
    loss = expected(input_ids=torch.tensor([ids]), labels=torch.tensor([ids])).loss
    assert_close(load(folder, trainable=True).evaluate([{"input_ids": ids, "labels": ids}]), loss.item())
