"""gpt-oss: attention sinks, alternate windows, and experts with biases and a clamped SwiGLU."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from zoo import blocks
from zoo.blocks import Scope
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("GptOssForCausalLM", model_type="gpt_oss")
class GptOss(Llama):
    windowed = True
    defaults = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}  # older transformers has no such fields
    # The gate is fixed, and the others repeat num_experts_per_tok and the rotary's original length.
    harmless = ("hidden_act", "experts_per_token", "initial_context_length")

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        width, heads, bias = self.width, self.heads, self.config.flag("attention_bias")
        spec = blocks.attention_spec(at, heads, window=self.window(index), causal=self.causal)
        return blocks.ComposedAttention(
            at,
            blocks.Projections(at, width, heads, bias=bias, rotary=self.rotary),
            blocks.Sinks(at, heads, at.attend(at, spec)),
            blocks.AttentionOutput(at / "o_proj", width, heads, bias),
        )

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        config, width = self.config, self.width
        count, chosen = config.size("num_local_experts"), config.size("num_experts_per_tok")
        limit, slope = config.number("swiglu_limit"), config.number("swiglu_alpha")
        weights = blocks.ExpertWeights(
            at.stored_transposed() / "experts",
            width,
            config.size("intermediate_size"),
            blocks.Gate("silu", limit, slope, shift=1.0, interleaved=True),
            count=count,
            keys=None,
            bias=True,
        )
        router = blocks.Router(at / "router", width, count=count, chosen=chosen, bias=True)
        return blocks.ComposedExperts(at, router, weights)

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"num_local_experts": 8, "num_experts_per_tok": 2} | super().small(fields)
