"""Llama with each norm after its block, and a norm over all query heads and all key heads."""

from typing import Any

from torch import nn

from zoo.blocks import AllHeadsRMSNorm, Layer, Scope
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("Olmo2ForCausalLM", model_type="olmo2")
class OLMo2(Llama):
    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        self.config.refuse("clip_qkv")
        eps = self.config.number("rms_norm_eps")
        q = AllHeadsRMSNorm(at / "q_norm", self.heads, eps)
        k = AllHeadsRMSNorm(at / "k_norm", self.heads, eps, kv=True)
        return super().attention(at, index, norms=(q, k), **parts)

    def layer(self, at: Scope, index: int) -> nn.Module:
        attention, mlp = self.blocks(at, index)
        return Layer(
            attention=self.residual(at, attention, after="post_attention_layernorm"),
            mlp=self.residual(at, mlp, after="post_feedforward_layernorm"),
        )
