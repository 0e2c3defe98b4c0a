"""Saves of weights and optimizer state that lie on GPUs."""

import pytest
import torch

from loaders.saving.export import optimizer_folder
from tests.support.families import tiny
from tests.support.hindered_saves import hindered
from tests.support.stored import stored_tensors
from tests.support.tiny import assert_close
from tests.training.support import SAMPLES


@pytest.mark.parametrize(
    "layout", [{}, pytest.param({"tp": 2, "dp": 2}, marks=[pytest.mark.slow, pytest.mark.ci])]
)
def test_a_save_in_the_background_has_the_values_of_its_moment(gpus, tmp_path, layout):
    model = gpus.load(tiny("llama").folder, trainable=True, dtype="float32", **layout)
    optimizer = model.optimizer(torch.optim.SGD, lr=0.1, momentum=0.9)
    model.forward_backward(SAMPLES)
    names = stored_tensors(tiny("llama").folder)
    momentum = {f"{name}/momentum_buffer": model.get_gradient(name) for name in names}
    optimizer.step()
    weights = {name: model.get_weight(name) for name in names}

    model.save(tmp_path / "blocking", optimizer=optimizer)
    with hindered(model, gate=tmp_path / "gate"):
        future = model.save(tmp_path / "background", optimizer=optimizer, wait=False)
        model.forward_backward(SAMPLES)
        optimizer.step()
    future.result(timeout=120)
    for folder in tmp_path / "blocking", tmp_path / "background":
        torch.testing.assert_close(stored_tensors(folder), weights, rtol=0, atol=0)
        assert_close(stored_tensors(optimizer_folder(folder)), momentum)
