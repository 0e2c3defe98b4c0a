"""Sequence parallelism, tiles and offloaded activations on GPUs."""

import pytest
import torch

from tests.support.families import tiny
from tests.training.support import SAMPLES, check_training
from zoo.blocks import tiling


@pytest.mark.parametrize(("tp", "pp", "shared"), [(2, 1, False), (2, 1, True), (2, 2, False)])
@pytest.mark.after_quick
def test_tp_ranks_divide_even_and_uneven_numbers_of_tokens(gpus, tp, pp, shared):
    model = gpus.load(tiny("llama").folder, tp, pp, shared=shared, trainable=True, dtype="float32")
    check_training(model, "llama", microbatch_tokens=24)


def test_offloaded_inputs_wait_on_the_host_and_tiles_change_nothing(gpus, monkeypatch):
    saved = []

    class Recording(torch.autograd.graph.save_on_cpu):
        def __init__(self, **options):
            super().__init__(**options)
            pack = self.pack_hook
            self.pack_hook = lambda x: saved.append(pack(x)[1]) or pack(x)

    monkeypatch.setattr("zoo.training.activation_checkpointing.save_on_cpu", Recording)
    monkeypatch.setattr(tiling, "GPU_TILE_TOKENS", 16)
    model = gpus.load(tiny("llama").folder, trainable=True, dtype="float32", offload=["activations"])
    check_training(model, "llama")
    inputs = [x for x in saved if x.numel()]
    assert all(x.is_cpu for x in inputs)
    assert [len(x) for x in inputs] == [sum(len(s["input_ids"]) for s in SAMPLES)] * len(model.module.layers)
