"""Qwen2 with a mixture of experts, and a shared expert that a sigmoid scales. Also Qwen1.5-MoE."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from zoo.blocks import Experts, GatedMLP, Scope, SigmoidScaled
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("Qwen2MoeForCausalLM", model_type="qwen2_moe")
class Qwen2Moe(Llama):
    windowed = True

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return super().attention(at, index, bias=self.config.flag("qkv_bias"), out_bias=False, **parts)

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        config = self.config
        dense = index in config.get("mlp_only_layers", []) or (index + 1) % config.size("decoder_sparse_step")
        if dense or config.get("num_experts") == 0:
            return super().mlp(at, index, **parts)
        return self.experts(at, normalize=config.flag("norm_topk_prob"))

    def experts(self, at: Scope, normalize: bool) -> nn.Module:
        config, width = self.config, self.width
        inner = config.size("shared_expert_intermediate_size")
        shared = GatedMLP(at / "shared_expert", width, inner, self.activation)
        return Experts(
            at,
            width,
            config.size("moe_intermediate_size"),
            self.activation,
            count=config.size("num_experts"),
            chosen=config.size("num_experts_per_tok"),
            normalize=normalize,
            shared=SigmoidScaled(at / "shared_expert_gate", width, shared),
        )

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
        return sizes | {"num_experts": 8, "num_experts_per_tok": 2} | super().small(fields)
