"""Recurrent layers, latent attention and images under context parallelism, on GPUs."""

import pytest

from tests.models.vision import gradients as images
from tests.models.vision import support as vision
from tests.support.exact import assert_same_bits
from tests.support.families import tiny
from tests.support.gpus import INTERPRETED, REAL
from tests.support.tiny import assert_close
from tests.training.support import check_training


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["lfm2", "qwen3_5_text", "nemotron_h", "deepseek_v3", "glm_moe_dsa", "deepseek_v4"]
)
def test_gradients_match_transformers(gpus, case):
    model = gpus.load(tiny(case).folder, cp=3, shared=True, trainable=True, dtype="float32")
    check_training(model, case, activation_checkpointing=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["paligemma/2", "qwen3_vl", "mllama"])
def test_spans_cut_through_images(gpus, case):
    reference, loss = images.backward(case)
    model = gpus.load(vision.tiny(case).folder, cp=3, shared=True, trainable=True, dtype="float32")
    assert_close(model.forward_backward(images.labelled(case)), loss)
    images.assert_gradients(model, reference.named_parameters())


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [REAL, INTERPRETED], indirect=True)
@pytest.mark.parametrize("case", ["qwen3_next", "deepseek_v4"])
def test_exact_bits_are_those_of_one_rank(gpus, case):
    if gpus.machine and case == "deepseek_v4":
        pytest.skip("takes the interpreter many minutes")
    options = {"exact": True, "dtype": "bfloat16"}
    alone = gpus.load(tiny(case).folder, **options)
    shared = gpus.load(tiny(case).folder, cp=2, shared=True, trainable=True, **options)
    # The interpreter is slow.
    sizes = {"lengths": (18,), "max_tokens": 2} if gpus.machine else {}
    assert_same_bits(alone, shared, 0, **sizes)
