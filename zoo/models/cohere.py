"""Command R: attention and MLP side by side after one layer norm, scaled logits, optional q and k norms."""

from functools import cached_property
from typing import Any

from torch import nn

from parallel.layers import VocabularyTable
from zoo.blocks import HeadLayerNorm, LanguageHead, Layer, LayerNorm, Rotary, Scope, SideBySide
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("CohereForCausalLM", model_type="cohere")
class Cohere(Llama):
    @cached_property
    def rotary(self) -> Rotary:
        return Rotary(self.config, self.heads.size, interleaved=True)

    def norm(self, at: Scope) -> nn.Module:
        return LayerNorm(at, self.width, self.config.number("layer_norm_eps"), bias=False)

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        if self.config.flag("use_qk_norm"):
            eps = self.config.number("layer_norm_eps")
            parts["norms"] = (
                HeadLayerNorm(at / "q_norm", self.heads, eps),
                HeadLayerNorm(at / "k_norm", self.heads, eps, kv=True),
            )
        return super().attention(at, index, **parts)

    def layer(self, at: Scope, index: int) -> nn.Module:
        both = SideBySide(at, *self.blocks(at, index))
        return Layer(both=self.residual(at, both, before="input_layernorm"))

    def head(self, at: Scope, table: VocabularyTable) -> LanguageHead:
        return LanguageHead(at, table, scale=self.config.number("logit_scale"))
