"""LFM2 with a mixture of experts, chosen by sigmoids, after its first layers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from zoo.blocks import ComposedExperts, ExpertWeights, Router, Scope
from zoo.models.lfm2 import Lfm2
from zoo.models.registry import register


@register("Lfm2MoeForCausalLM", model_type="lfm2_moe")
class Lfm2Moe(Lfm2):
    def inner_width(self) -> int:
        return self.config.size("intermediate_size")

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        config = self.config
        if index < config.number("num_dense_layers"):
            return super().mlp(at, index, **parts)
        inner, count = config.size("moe_intermediate_size"), config.size("num_experts")
        router = Router(
            at / "gate",
            self.width,
            count=count,
            chosen=config.size("num_experts_per_tok"),
            normalize=config.flag("norm_topk_prob"),
            score="sigmoid",
            scale=config.number("routed_scaling_factor"),
            eps=1e-6,
            correction=at / "expert_bias" if config.flag("use_expert_bias") else None,
        )
        weights = ExpertWeights(
            at / "experts", self.width, inner, "silu", count=count, keys=("w1", "w3", "w2")
        )
        return ComposedExperts(at, router, weights)

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64} | super().small(
            fields
        )
