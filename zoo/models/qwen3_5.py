"""Qwen3-VL's tower, without its inner features, before Qwen3.5's gated delta nets."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from zoo.core.config import Config
from zoo.models.llama import Llama
from zoo.models.qwen3_5_moe_text import Qwen35MoeText
from zoo.models.qwen3_5_text import Qwen35Text
from zoo.models.qwen3_vl import Qwen3VL
from zoo.models.registry import register


@register("Qwen3_5ForConditionalGeneration", model_type="qwen3_5")
class Qwen35(Qwen3VL):
    small_tower: ClassVar[Mapping[str, Any]] = {**Qwen3VL.small_tower, "deepstack_visual_indexes": []}

    @classmethod
    def text_family(cls, text: Config) -> type[Llama]:
        return Qwen35Text

    @cached_property
    def tapped(self) -> list[int]:
        self.vision.refuse("deepstack_visual_indexes")
        return []

    def unused(self, task: str) -> list[str]:
        # Alone, the language model passes over a tower too, which here would hide a stray tensor.
        return [r"^mtp\."] if self.has_tower else super().unused(task)


@register("Qwen3_5MoeForConditionalGeneration", model_type="qwen3_5_moe")
class Qwen35Moe(Qwen35):
    """Qwen3.5 with images, and with routed and shared experts in every layer."""

    @classmethod
    def text_family(cls, text: Config) -> type[Llama]:
        return Qwen35MoeText
