"""The text of Qwen3.5 with Qwen2's routed and shared experts in every layer."""

from typing import Any

from torch import nn

from zoo.blocks import Scope
from zoo.models.qwen2_moe import Qwen2Moe
from zoo.models.qwen3_5_text import Qwen35Text
from zoo.models.registry import register


@register("Qwen3_5MoeForCausalLM", "Qwen3_5MoeTextModel", model_type="qwen3_5_moe_text")
class Qwen35MoeText(Qwen35Text, Qwen2Moe):
    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return self.experts(at, normalize=True)
