"""LFM2 and LFM2.5: gated short convolutions, with attention in a few layers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from zoo.blocks import AttentionKeys, GatedConvolution, GatedMLP, Layer, RMSNorm, Scope
from zoo.core.config import Config
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("Lfm2ForCausalLM", model_type="lfm2")
class Lfm2(Llama):
    layer_types = ("full_attention", "conv")

    def norm(self, at: Scope) -> nn.Module:
        return RMSNorm(at, self.width, self.config.number("norm_eps"))

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        eps = self.config.number("norm_eps")
        q, k = (RMSNorm(at / f"{name}_layernorm", self.heads.size, eps, per_head=True) for name in "qk")
        return super().attention(at, index, keys=AttentionKeys(out="out_proj"), norms=(q, k), bias=False)

    def inner_width(self) -> int:
        config, inner = self.config, self.config.size("intermediate_size")
        if not config.flag("block_auto_adjust_ff_dim"):
            return inner
        unit = config.size("block_multiple_of")
        return -(-int(config.number("block_ffn_dim_multiplier") * (2 * inner // 3)) // unit) * unit

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return GatedMLP(at, self.width, self.inner_width(), "silu", gate_up=("w1", "w3"), down="w2")

    def layer(self, at: Scope, index: int) -> nn.Module:
        mixer: nn.Module
        if self.layer_type(index) == "conv":
            length, bias = self.config.size("conv_L_cache"), self.config.flag("conv_bias")
            mixer = GatedConvolution(at / "conv", self.width, length, bias=bias)
        else:
            mixer = self.attention(at / "self_attn", index)
        return Layer(
            mixer=self.residual(at, mixer, before="operator_norm"),
            mlp=self.residual(at, self.mlp(at / "feed_forward", index), before="ffn_norm"),
        )

    def final(self, at: Scope) -> nn.Module:
        return self.norm(at / "model.embedding_norm")

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        sizes = super().small(fields)
        if "full_attn_idxs" in fields:
            return sizes
        depth = Config(sizes).size("num_hidden_layers")
        return {"layer_types": [("conv", "conv", "full_attention")[i % 3] for i in range(depth)]} | sizes
