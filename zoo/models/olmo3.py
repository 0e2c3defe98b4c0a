"""OLMo 2 with a sliding window in most layers, and rotary that is scaled only in the others."""

from functools import cached_property
from typing import Any

from torch import nn

from zoo.blocks import Rotary, Scope
from zoo.models.olmo2 import OLMo2
from zoo.models.registry import register


@register("Olmo3ForCausalLM", model_type="olmo3")
class OLMo3(OLMo2):
    windowed = True

    @cached_property
    def rotaries(self) -> dict[str, Rotary]:
        kinds = {self.layer_type(index) for index in range(self.depth)}
        return {kind: Rotary(self.config, self.heads.size, layer_type=kind) for kind in kinds}

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return super().attention(at, index, rotary=self.rotaries[self.layer_type(index)], **parts)
