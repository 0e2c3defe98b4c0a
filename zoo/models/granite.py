"""Llama with multipliers on the embedding, the attention scores, each block's output and the logits."""

from typing import Any

from torch import nn

from parallel.layers import VocabularyTable
from zoo.blocks import Embedding, LanguageHead, Residual, Scope
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("GraniteForCausalLM", model_type="granite")
class Granite(Llama):
    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        return Embedding(at, table, scale=self.config.number("embedding_multiplier"), scales_given=True)

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return super().attention(at, index, scale=self.config.number("attention_multiplier"), **parts)

    def residual(self, at: Scope, block: nn.Module, **norm_keys: str) -> Residual:
        residual = super().residual(at, block, **norm_keys)
        residual.scale = self.config.number("residual_multiplier")
        return residual

    def head(self, at: Scope, table: VocabularyTable) -> LanguageHead:
        if not (divisor := self.config.number("logits_scaling")):
            raise ValueError("the config's logits_scaling is 0, but the logits are divided by it")
        return LanguageHead(at, table, scale=1 / divisor)
