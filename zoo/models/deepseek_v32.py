"""DeepSeek V3.2: latent attention over the tokens that an indexer chooses."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from torch import nn

from zoo.blocks import Indexer, IndexKeys, Rotary, Scope
from zoo.core.config import Config
from zoo.models.glm4_moe_lite import GLM4MoeLite
from zoo.models.registry import register


@register("DeepseekV32ForCausalLM", model_type="deepseek_v32")
class DeepseekV32(GLM4MoeLite):
    interleaved_indexer: ClassVar[bool] = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.refuse("mlp_bias")
        config.require("rope_interleave", True)
        config.require("indexer_rope_interleave", self.interleaved_indexer)
        config.kinds("layer_types", self.depth, ("indexed_attention", "deepseek_sparse_attention"))

    @cached_property
    def index_rotary(self) -> Rotary:
        return Rotary(self.config, self.sizes.rotary, self.interleaved_indexer)

    def indexer(self, at: Scope, index: int, shared_as: str | None = None) -> nn.Module:
        config, rotary, size = self.config, self.index_rotary, self.config.size("index_head_dim")
        if size < self.sizes.rotary:
            raise ValueError(f"the config's index_head_dim is {size}, which is less than qk_rope_head_dim")
        return Indexer(
            at,
            self.width,
            config.size("q_lora_rank"),
            IndexKeys(at, self.width, size, rotary),
            rotary,
            heads=config.size("index_n_heads"),
            size=size,
            budget=config.size("index_topk"),
            shared_as=shared_as,
        )

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return super().attention(at, index, indexer=self.indexer(at / "indexer", index), **parts)

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 64} | super().small(fields)
