"""Gated delta nets and gated attention as in Qwen3.5, with fused projections, and Qwen2's experts."""

from functools import cached_property

from zoo.blocks import Rotary
from zoo.models.qwen2_moe import Qwen2Moe
from zoo.models.qwen3_5_text import Qwen35Text
from zoo.models.registry import register


@register("Qwen3NextForCausalLM", model_type="qwen3_next")
class Qwen3Next(Qwen35Text, Qwen2Moe):
    grouped = True

    @cached_property
    def rotary(self) -> Rotary | None:
        return Rotary(self.config, self.heads.size)
