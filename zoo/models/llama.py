"""Llama, whose methods are the seams at which its many relatives differ."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import nn

from zoo.blocks import Attention, GatedMLP, Layer, Residual, RMSNorm, Rotary, Scope
from zoo.config import Config
from zoo.family import Family
from zoo.registry import register


@register("LlamaForCausalLM", "LLaMAForCausalLM", model_type="llama")
class Llama(Family):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.length_limit = 2**27  # no table of positions runs out

    @cached_property
    def rotary(self) -> Rotary:
        return Rotary(self.config, self.heads.size)

    def norm(self, at: Scope) -> nn.Module:
        return RMSNorm(at, self.width, self.config.number("rms_norm_eps"))

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        usual = {"rotary": self.rotary, "bias": self.config.flag("attention_bias"), "causal": self.causal}
        return Attention(at, self.width, self.heads, **usual | parts)

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        inner, activation = self.config.size("intermediate_size"), self.config.text("hidden_act")
        return GatedMLP(at, self.width, inner, activation, bias=self.config.flag("mlp_bias"), **parts)

    def layer(self, at: Scope, index: int) -> nn.Module:
        attention, mlp = self.attention(at / "self_attn", index), self.mlp(at / "mlp", index)
        return Layer(
            attention=Residual(at, attention, before=self.norm(at / "input_layernorm")),
            mlp=Residual(at, mlp, before=self.norm(at / "post_attention_layernorm")),
        )

    def final(self, at: Scope) -> nn.Module:
        return self.norm(at / "model.norm")

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        fields = super().small(fields)
        return {"num_key_value_heads": fields["num_attention_heads"], **fields}
