"""Llama with fused projections, longrope and an optional sliding window. Also Phi-3.5 and Phi-4."""

from functools import cached_property
from typing import Any

from torch import nn

from zoo.blocks import AttentionKeys, Rotary, Scope
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("Phi3ForCausalLM", model_type="phi3")
class Phi3(Llama):
    windowed = True

    @cached_property
    def rotary(self) -> Rotary:
        return Rotary(self.config, self.heads.size, recomputes=True)

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return super().attention(at, index, keys=AttentionKeys(qkv="qkv_proj"), **parts)

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return super().mlp(at, index, gate_up="gate_up_proj", **parts)
