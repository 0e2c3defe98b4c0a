"""Llama with no rotary in every fourth layer, and optional sliding windows."""

from typing import Any

from torch import nn

from zoo.blocks import Scope
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("SmolLM3ForCausalLM", model_type="smollm3")
class SmolLM3(Llama):
    windowed = True

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        rotates = self.config.get("no_rope_layers")  # despite its name, 1 marks a layer that has rotary
        if not isinstance(rotates, list) or len(rotates) < self.depth:
            raise ValueError(
                f"the config's no_rope_layers is {rotates!r:.80}, but must list {self.depth} layers"
            )
        return super().attention(at, index, rotary=self.rotary if rotates[index] else None, **parts)
