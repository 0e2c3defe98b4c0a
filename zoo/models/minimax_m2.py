"""MiniMax-M2: OLMoE's attention, and Mixtral's experts under a sigmoid router with a correction."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import nn

from zoo.blocks import ComposedExperts, ExpertWeights, Rotary, Router, Scope
from zoo.core.config import Config
from zoo.models.mixtral import Mixtral
from zoo.models.olmoe import OLMoE
from zoo.models.registry import register

# Published configs name switches that have one value in all of them, and that transformers does not read.
_FIXED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
    **{f"layernorm_{part}_beta": 1 for part in ("full_attention", "linear_attention", "mlp")},
}


@register("MiniMaxM2ForCausalLM", model_type="minimax_m2")
class MiniMaxM2(OLMoE):
    naming, block_keys = Mixtral.naming, Mixtral.block_keys
    harmless = ("use_mtp", "num_mtp_modules", "mtp_transformer_layers", "shared_moe_mode")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.refuse("sliding_window")
        for name, value in (_FIXED | {"attn_type_list": [1] * self.depth}).items():
            if config.get(name, value) != value:
                raise ValueError(f"the config's {name}={config.get(name)!r:.80} is not supported")

    @cached_property
    def rotary(self) -> Rotary:
        """Published configs count the columns that turn, which transformers 5.17 does not translate."""
        config, size = self.config, self.heads.size
        part = config.size("rotary_dim", size) / size
        rope = {"partial_rotary_factor": part} | config.section("rope_parameters").fields
        return Rotary(Config(config.fields | {"rope_parameters": rope}), size)

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        config, width = self.config, self.width
        count, inner = config.size("num_local_experts"), config.size("intermediate_size")
        router = Router(
            at.in_float32() / "gate",
            width,
            count=count,
            chosen=config.size("num_experts_per_tok"),
            score="sigmoid",
            correction=at / "e_score_correction_bias",
        )
        keys = ("w1", "w3", "w2")
        return ComposedExperts(
            at, router, ExpertWeights(at / "experts", width, inner, self.activation, count=count, keys=keys)
        )

    def unused(self, task: str) -> list[str]:
        """The draft layers, which are stored after the last."""
        drafts = range(self.depth, self.depth + int(self.config.number("num_mtp_modules", 0)))
        return [rf"(^|\.)layers\.{index}\." for index in drafts]

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        return super().small({"num_local_experts": 8, **fields})
