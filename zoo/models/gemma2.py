"""Gemma with norms on both sides of each block, soft caps, and a sliding window in every other layer."""

from typing import Any

from torch import nn

from parallel.layers import VocabularyTable
from zoo.blocks import LanguageHead, Layer, Scope
from zoo.models.gemma import Gemma
from zoo.models.registry import register


@register("Gemma2ForCausalLM", model_type="gemma2")
class Gemma2(Gemma):
    windowed = True

    @property
    def activation(self) -> str:
        return self.config.text("hidden_activation")

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        scale = self.config.size("query_pre_attn_scalar") ** -0.5
        soft_cap = self.config.number("attn_logit_softcapping", 0) or None
        return super().attention(at, index, scale=scale, soft_cap=soft_cap, **parts)

    def layer(self, at: Scope, index: int) -> nn.Module:
        attention, mlp = self.blocks(at, index)
        return Layer(
            attention=self.residual(
                at, attention, before="input_layernorm", after="post_attention_layernorm"
            ),
            mlp=self.residual(
                at, mlp, before="pre_feedforward_layernorm", after="post_feedforward_layernorm"
            ),
        )

    def head(self, at: Scope, table: VocabularyTable) -> LanguageHead:
        return LanguageHead(at, table, soft_cap=self.config.number("final_logit_softcapping", 0) or None)
