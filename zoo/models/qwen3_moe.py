"""Qwen3 with a mixture of experts in place of some or all MLPs."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from zoo.blocks import Experts, Scope
from zoo.models.qwen3 import Qwen3
from zoo.models.registry import register


@register("Qwen3MoeForCausalLM", model_type="qwen3_moe")
class Qwen3Moe(Qwen3):
    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        config = self.config
        dense = index in config.get("mlp_only_layers", []) or (index + 1) % config.size("decoder_sparse_step")
        if dense or config.get("num_experts") == 0:
            return super().mlp(at, index, **parts)
        return self.experts(at, normalize=config.flag("norm_topk_prob"))

    def experts(self, at: Scope, **parts: Any) -> nn.Module:
        config = self.config
        return Experts(
            at,
            self.width,
            config.size("moe_intermediate_size"),
            self.activation,
            count=config.size("num_experts"),
            chosen=config.size("num_experts_per_tok"),
            **parts,
        )

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        count = {} if "num_local_experts" in fields else {"num_experts": 8}
        return count | {"num_experts_per_tok": 2, "moe_intermediate_size": 64} | super().small(fields)
