"""Phi-1 to Phi-2: attention and MLP side by side after one layer norm, partial rotary, and a biased head."""

from typing import Any

from torch import nn

from parallel.layers import VocabularyTable
from zoo.blocks import MLP, AttentionKeys, BiasedHead, LanguageHead, Layer, LayerNorm, Scope, SideBySide
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("PhiForCausalLM", model_type="phi")
class Phi(Llama):
    def norm(self, at: Scope) -> nn.Module:
        return LayerNorm(at, self.width, self.config.number("layer_norm_eps"))

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        if self.config.flag("qk_layernorm"):
            size, eps = self.heads.size, self.config.number("layer_norm_eps")
            parts["norms"] = tuple(LayerNorm(at / f"{x}_layernorm", size, eps, per_head=True) for x in "qk")
        return super().attention(at, index, keys=AttentionKeys(out="dense"), bias=True, **parts)

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        inner = self.config.size("intermediate_size")
        return MLP(at, self.width, inner, self.activation, up="fc1", down="fc2")

    def layer(self, at: Scope, index: int) -> nn.Module:
        both = SideBySide(at, *self.blocks(at, index))
        return Layer(both=self.residual(at, both, before="input_layernorm"))

    def final(self, at: Scope) -> nn.Module:
        return self.norm(at / "model.final_layernorm")

    def head(self, at: Scope, table: VocabularyTable) -> LanguageHead:
        return BiasedHead(at / self.head_key, table)
