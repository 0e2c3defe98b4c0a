"""Llama with biases on q, k and v, and optional sliding windows. Also Qwen1.5 and Qwen2.5."""

from typing import Any

from torch import nn

from zoo.blocks import Scope
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("Qwen2ForCausalLM", model_type="qwen2")
class Qwen2(Llama):
    windowed = True

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return super().attention(at, index, bias=True, out_bias=False, **parts)
