"""Master weights, gradients and optimizer state are divided among all ranks that hold a copy."""

import pytest
import torch

from tests.support.families import tiny
from tests.support.tiny import assert_close
from tests.training.support import SAMPLES, assert_gradients, gradients, mean_loss, reference

IN_CI = [pytest.mark.slow, pytest.mark.ci]


@pytest.mark.parametrize(
    ("case", "layout", "checkpointing"),
    [
        ("mixtral", {"dp": 3}, False),
        ("mixtral", {"tp": 4, "expert_parallel": 2}, True),
        ("gpt_oss", {"tp": 2, "dp": 2}, False),
        ("gpt_oss", {"dp": 4, "expert_parallel": 2}, True),
        ("deepseek_v3", {"pp": 2, "dp": 2, "pipeline": "zero-bubble"}, False),
        ("deepseek_v4", {"dp": 3}, False),
    ],
)
def test_steps_match_transformers(load, case, layout, checkpointing):
    expected = reference(case)
    theirs = torch.optim.SGD(expected.parameters(), lr=0.1)
    model = load(tiny(case).folder, trainable=True, **layout)
    ours = model.optimizer(torch.optim.SGD, lr=0.1)
    for _ in range(2):
        loss = mean_loss(expected, SAMPLES)
        loss.backward()
        options = {"microbatch_tokens": 12, "activation_checkpointing": checkpointing}
        assert_close(model.forward_backward(SAMPLES, **options), loss.item())
        assert_gradients(model, gradients(expected, case))
        assert_close(ours.step(), torch.nn.utils.clip_grad_norm_(expected.parameters(), torch.inf).item())
        theirs.step()
        theirs.zero_grad()
