"""DeepSeek V3 and R1, and Kimi K2: latent attention, and routed experts beside shared ones."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import nn

from zoo.blocks import LatentAttention, LatentSizes, Rotary, Scope
from zoo.core.config import Config
from zoo.models.glm4_moe import GLM4Moe
from zoo.models.registry import register

# The makers' own code has these switches, and every release sets them so.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


@register("DeepseekV3ForCausalLM", "kimi_k2", model_type="deepseek_v3")
class DeepseekV3(GLM4Moe):
    harmless = (*GLM4Moe.harmless, "ep_size", "seq_aux", "qk_head_dim")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for name, value in (_FIXED | {"is_causal": True, "num_key_value_heads": self.heads.query}).items():
            config.require(name, value)
        query_rank = None if config.get("q_lora_rank") is None else config.size("q_lora_rank")
        names = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        self.sizes = LatentSizes(self.heads.query, query_rank, *map(config.size, names))

    @cached_property
    def rotary(self) -> Rotary:
        rotary = Rotary(self.config, self.sizes.rotary, self.config.is_on("rope_interleave"))
        if rotary.frequencies.is_partial:
            raise ValueError("the config's partial_rotary_factor is not supported by latent attention")
        return rotary

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        rope, sizes = self.config.section("rope_parameters"), self.sizes
        scale, bias = (sizes.plain + sizes.rotary) ** -0.5, self.config.flag("attention_bias")
        if rope.text("rope_type", "default") != "default" and (weight := rope.number("mscale_all_dim", 0)):
            scale *= (1 + 0.1 * weight * math.log(max(rope.number("factor"), 1))) ** 2
        return LatentAttention(at, self.width, sizes, self.rotary, scale=scale, bias=bias, **parts)

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        ranks = {"q_lora_rank": 48, "kv_lora_rank": 32, "n_group": 1, "topk_group": 1}
        sizes = ranks | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
        small = sizes | super().small(fields)
        return {name: value for name, value in small.items() if name != "head_dim" or name in fields}
