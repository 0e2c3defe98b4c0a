"""Llama with a mixture of experts, and a norm over all query heads and all key heads."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from zoo.blocks import AllHeadsRMSNorm, Experts, Scope
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("OlmoeForCausalLM", model_type="olmoe")
class OLMoE(Llama):
    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        self.config.refuse("clip_qkv")
        eps = self.config.number("rms_norm_eps")
        norms = tuple(AllHeadsRMSNorm(at / f"{x}_norm", self.heads, eps, kv=x == "k") for x in "qk")
        return super().attention(at, index, norms=norms, **parts)

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        config = self.config
        return Experts(
            at,
            self.width,
            config.size("intermediate_size"),
            self.activation,
            count=config.size("num_experts"),
            chosen=config.size("num_experts_per_tok"),
            normalize=config.flag("norm_topk_prob"),
        )

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        count = {} if "num_local_experts" in fields else {"num_experts": 8}
        return count | {"num_experts_per_tok": 2} | super().small(fields)
