"""Exact bits and adapters on GPUs. On the stand-in, Triton's own kernels run in its interpreter."""

import pytest

from tests.support.checks import check
from tests.support.exact import assert_same_bits
from tests.support.families import tiny
from tests.support.gpus import INTERPRETED, REAL
from tests.support.matrix import run
from tests.training.support import SAMPLES, mean_loss


@pytest.mark.parametrize("gpus", [REAL, INTERPRETED], indirect=True)
@pytest.mark.parametrize(
    "case",
    [run(case, quick=False) for case in ("mistral", "gpt_oss", "deepseek_v32", "qwen3_next", "nemotron_h")],
)
def test_exact_bits_are_the_same_alone_and_split(gpus, case):
    options = {"exact": True, "dtype": "bfloat16"}
    alone = gpus.load(tiny(case).folder, **options)
    other = gpus.load(tiny(case).folder, 2, shared=True, trainable=True, chunk_tokens=16, **options)
    if gpus.machine:  # the interpreter is slow
        assert_same_bits(alone, other, 0, lengths=(18,), max_tokens=2)
    else:
        assert_same_bits(alone, other, 0)


@pytest.fixture(scope="module")
def tuned():
    """Made before the stand-in is, which PEFT's optional imports would take for a real GPU."""
    pytest.importorskip("peft")
    from tests.support.adapters import adapted

    return adapted(tiny("mixtral"), target_modules="all-linear")


def test_an_adapter_trains_and_is_captured(tuned, gpus):
    loss = mean_loss(tuned.model, SAMPLES).item()
    model = gpus.load(tiny("mixtral").folder, trainable=True, lora=tuned.folder)
    check(model, tuned)
    optimizer = model.optimizer(lr=0.01)
    assert model.forward_backward(SAMPLES) == pytest.approx(loss, rel=1e-4)
    optimizer.step()
    assert model.evaluate(SAMPLES) < loss
