"""Llama with a norm on each query and key head, and optional sliding windows."""

from typing import Any

from torch import nn

from zoo.blocks import RMSNorm, Scope
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("Qwen3ForCausalLM", model_type="qwen3")
class Qwen3(Llama):
    windowed = True

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        eps = self.config.number("rms_norm_eps")
        q, k = (RMSNorm(at / key, self.heads.size, eps, per_head=True) for key in ("q_norm", "k_norm"))
        return super().attention(at, index, norms=(q, k), **parts)
