"""The text of Qwen3.5: gated delta nets, with gated attention in every fourth layer."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from torch import nn

from loaders.names import Naming
from zoo.blocks import DraftLayers, GatedAttention, GatedDeltaNet, RecurrentHeads, RMSNorm, Rotary, Scope
from zoo.blocks.positions.axes import InterleavedAxesRotary
from zoo.core.config import Config
from zoo.models.llama import Llama
from zoo.models.registry import register


@register(
    "Qwen3_5ForCausalLM",
    "Qwen3_5TextModel",
    "Qwen3_5TextForSequenceClassification",
    model_type="qwen3_5_text",
)
class Qwen35Text(Llama):
    layer_types = ("full_attention", "linear_attention")
    grouped: ClassVar[bool] = False  # whether the delta nets' projections are ordered by key head
    naming = Naming(renames={r"^model\.language_model\.": "model."})

    @cached_property
    def rotary(self) -> Rotary | None:
        return InterleavedAxesRotary(self.config, self.heads.size, (11, 11, 10))

    def norm(self, at: Scope) -> nn.Module:
        return RMSNorm(at, self.width, self.config.number("rms_norm_eps"), offset=1.0)

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        eps, bias = self.config.number("rms_norm_eps"), self.config.flag("attention_bias")
        q, k = (RMSNorm(at / key, self.heads.size, eps, 1.0, per_head=True) for key in ("q_norm", "k_norm"))
        parts = {"norms": (q, k), "rotary": self.rotary, "bias": bias, "causal": self.causal, **parts}
        return GatedAttention(at, self.width, self.heads, **parts)

    def delta_net(self, at: Scope) -> nn.Module:
        config = self.config
        sizes = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
        return GatedDeltaNet(
            at,
            self.width,
            RecurrentHeads(*(config.size(f"linear_{name}") for name in sizes)),
            length=config.size("linear_conv_kernel_dim"),
            eps=config.number("rms_norm_eps"),
            activation=self.activation,
            grouped=self.grouped,
        )

    def blocks(self, at: Scope, index: int) -> tuple[nn.Module, nn.Module]:
        if self.layer_type(index) == "full_attention":
            return super().blocks(at, index)
        return self.delta_net(at / "linear_attn"), self.mlp(at / "mlp", index)

    def draft_layers(self) -> DraftLayers:
        attending = (index for index in range(self.depth) if self.layer_type(index) == "full_attention")
        keys = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc")
        return DraftLayers({"mtp.layers.0": max(attending, default=0)}, self.norm, "mtp.norm", "mtp", *keys)

    def unused(self, task: str) -> list[str]:
        """The draft layers, and the tower of a checkpoint that has one."""
        return [r"^mtp\.", r"^model\.visual\."]

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        sizes = super().small(fields)
        heads = Config(sizes).size("num_attention_heads")
        counts = {"linear_num_key_heads": heads, "linear_num_value_heads": 2 * heads}
        # A small random head's result can be near zero, where the usual eps would magnify its rounding.
        return counts | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "rms_norm_eps": 1e-2} | sizes
