"""A definition whose copies of a weight get different gradients is refused, until it says that they add."""

import pytest

import zoo
from parallel.placement import set_partial
from tests.support.families import tiny
from tests.training.support import SAMPLES, check_training
from zoo.blocks import RMSNorm
from zoo.models import registry
from zoo.models.qwen3 import Qwen3


@pytest.mark.parametrize("marked", [False, True])
def test_a_norm_on_each_ranks_own_heads(load, monkeypatch, marked):
    zoo.architectures()  # the built-in families register on first use, and must outlive this test
    monkeypatch.setattr(registry, "_families", dict(registry._families))

    @registry.register("Qwen3ForCausalLM", model_type="qwen3")
    class Own(Qwen3):
        def layer(self, at, index):
            layer = super().layer(at, index)
            for block in layer.attention.block.modules():
                if isinstance(block, RMSNorm):
                    set_partial(block, marked)
            return layer

    model = load(tiny("qwen3").folder, 2, trainable=True)
    if marked:
        check_training(model, "qwen3")
    else:
        with pytest.raises(ValueError, match=r"all of model.layers.0.self_attn.k_norm.weight.*set_partial"):
            model.forward_backward(SAMPLES)
