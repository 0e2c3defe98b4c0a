"""GLM-4.5 to 4.7: rotary on half of each head, and DeepSeek V3's routed and shared experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from zoo.blocks import ComposedExperts, DraftLayers, ExpertWeights, GatedMLP, RMSNorm, Scope, grouped_router
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("Glm4MoeForCausalLM", model_type="glm4_moe")
class GLM4Moe(Llama):
    harmless: ClassVar[tuple[str, ...]] = ("num_nextn_predict_layers", "num_mtp_layers")

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        if self.config.flag("use_qk_norm"):
            eps, size = self.config.number("rms_norm_eps"), self.heads.size
            parts["norms"] = tuple(RMSNorm(at / f"{x}_norm", size, eps, per_head=True) for x in "qk")
        return super().attention(at, index, out_bias=False, **parts)

    def is_dense(self, index: int) -> bool:
        return index < self.config.number("first_k_dense_replace")

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        config, width = self.config, self.width
        if self.is_dense(index):
            return super().mlp(at, index, **parts)
        inner, count = config.size("moe_intermediate_size"), config.size("n_routed_experts")
        weights = ExpertWeights(at / "experts", width, inner, self.activation, count=count)
        shared = GatedMLP(
            at / "shared_experts", width, inner * config.size("n_shared_experts"), self.activation
        )
        return ComposedExperts(at, grouped_router(at / "gate", config), weights, shared)

    def draft_layers(self) -> DraftLayers:
        key = f"model.layers.{self.depth}"
        return DraftLayers({key: self.depth - 1}, self.norm, f"{key}.shared_head.norm", key)

    def unused(self, task: str) -> list[str]:
        """The draft layers, which are stored after the last."""
        drafts = range(self.depth, self.depth + int(self.config.number("num_nextn_predict_layers", 1)))
        return [rf"(^|\.)layers\.{index}\." for index in drafts]

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        sizes = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        return sizes | super().small(fields)
