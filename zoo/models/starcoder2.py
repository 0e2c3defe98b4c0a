"""StarCoder2: rotary positions, layer norms, a plain MLP, biases and an optional sliding window."""

from typing import Any

from torch import nn

from zoo.blocks import MLP, LayerNorm, Scope
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("Starcoder2ForCausalLM", model_type="starcoder2")
class Starcoder2(Llama):
    windowed = True

    def norm(self, at: Scope) -> nn.Module:
        return LayerNorm(at, self.width, self.config.number("norm_epsilon"))

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return super().attention(at, index, bias=self.config.flag("use_bias"), **parts)

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        inner, bias = self.config.size("intermediate_size"), self.config.flag("use_bias")
        return MLP(at, self.width, inner, self.activation, up="c_fc", down="c_proj", bias=bias)
