"""OPT: learned positions, norms before or after, and an embedding that may be narrower than the layers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from parallel.layers import Linear, Table, VocabularyTable
from zoo.blocks import MLP, Attention, AttentionKeys, Embedding, Layer, LayerNorm, Residual, Scope, Steps
from zoo.core.config import Config
from zoo.definition.family import Family
from zoo.models.registry import register

POSITION_OFFSET = 2


@register("OPTForCausalLM", model_type="opt")
class OPT(Family):
    table_key = "model.decoder.embed_tokens"
    layers_key = "model.decoder.layers"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.table_width = config.size("word_embed_proj_dim")
        self.projected = self.table_width != self.width
        self.pre_norm = config.flag("do_layer_norm_before")

    def norm(self, at: Scope) -> nn.Module:
        affine = self.config.flag("layer_norm_elementwise_affine")
        return LayerNorm(at, self.width, 1e-5, weight=affine, bias=affine)

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        at /= "model.decoder"
        project = Linear(at / "project_in", self.table_width, self.width) if self.projected else None
        rows = self.max_length + POSITION_OFFSET
        positions = Table(at / "embed_positions", rows, self.width, POSITION_OFFSET)
        return Embedding(at, table, project=project, positions=positions)

    def layer(self, at: Scope, index: int) -> nn.Module:
        def residual(block: nn.Module, norm_key: str) -> Residual:
            norm = self.norm(at / norm_key)
            return Residual(at, block, before=norm) if self.pre_norm else Residual(at, block, around=norm)

        bias, keys = self.config.flag("enable_bias"), AttentionKeys(out="out_proj")
        attention = Attention(
            at / "self_attn", self.width, self.heads, keys=keys, bias=bias, causal=self.causal
        )
        inner, activation = self.config.size("ffn_dim"), self.config.text("activation_function")
        mlp = MLP(at, self.width, inner, activation, up="fc1", down="fc2", bias=bias)
        return Layer(
            attention=residual(attention, "self_attn_layer_norm"), mlp=residual(mlp, "final_layer_norm")
        )

    def final(self, at: Scope) -> nn.Module:
        at /= "model.decoder"
        normed = self.pre_norm and not self.config.flag("_remove_final_layer_norm")
        return Steps(
            self.norm(at / "final_layer_norm") if normed else None,
            Linear(at / "project_out", self.width, self.table_width) if self.projected else None,
        )

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"ffn_dim": 256, **super().small(fields)}
