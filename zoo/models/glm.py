"""GLM-4: Llama with interleaved rotary on half of each head and a fused MLP."""

from functools import cached_property
from typing import Any

from torch import nn

from zoo.blocks import Layer, Rotary, Scope
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("GlmForCausalLM", model_type="glm")
class GLM(Llama):
    @cached_property
    def rotary(self) -> Rotary:
        return Rotary(self.config, self.heads.size, interleaved=True)

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return super().attention(at, index, out_bias=False, **parts)

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return super().mlp(at, index, gate_up="gate_up_proj", **parts)


@register("Glm4ForCausalLM", model_type="glm4")
class GLM4(GLM):
    """GLM-4-0414, which adds a norm after each block."""

    def layer(self, at: Scope, index: int) -> nn.Module:
        attention, mlp = self.blocks(at, index)
        return Layer(
            attention=self.residual(
                at, attention, before="input_layernorm", after="post_self_attn_layernorm"
            ),
            mlp=self.residual(at, mlp, before="post_attention_layernorm", after="post_mlp_layernorm"),
        )
