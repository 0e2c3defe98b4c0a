"""Gemma 2 with a norm on each query and key head, and a rotary base for each type of layer."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import nn

from zoo.blocks import RMSNorm, Rotary, Scope
from zoo.core.config import Config
from zoo.models.gemma2 import Gemma2
from zoo.models.registry import register


@register("Gemma3ForCausalLM", model_type="gemma3_text")
class Gemma3(Gemma2):
    @cached_property
    def rotaries(self) -> dict[str, Rotary]:
        kinds = {self.layer_type(index) for index in range(self.depth)}
        return {kind: Rotary(self.config, self.heads.size, layer_type=kind) for kind in kinds}

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        # No release sets it, and implementations disagree on whether it counts.
        self.config.refuse("attn_logit_softcapping")
        size, eps = self.heads.size, self.config.number("rms_norm_eps")
        q, k = (RMSNorm(at / key, size, eps, offset=1.0, per_head=True) for key in ("q_norm", "k_norm"))
        rotary = self.rotaries[self.layer_type(index)]
        return super().attention(at, index, norms=(q, k), rotary=rotary, **parts)

    @classmethod
    def complete(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        if not Config(fields).flag("use_bidirectional_attention"):
            return super().complete(fields)
        # The stored window spans both sides. Versions of transformers differ in how they report its half.
        fields = super().complete({**fields, "use_bidirectional_attention": False, "is_causal": False})
        return {**fields, "sliding_window": Config(fields).size("sliding_window") // 2}
