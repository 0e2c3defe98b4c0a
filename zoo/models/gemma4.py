"""Gemma 3 with plain norms, heads by type of layer, shared keys, per-layer embeddings, and experts."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from parallel.layers import VocabularyTable
from zoo.blocks import GatedMLP, Layer, Residual, RMSNorm, Scope
from zoo.blocks.attention.gemma import GemmaAttentions
from zoo.blocks.experts.gemma import ExpertsBesideMLP
from zoo.blocks.per_layer import LayerScalar, PerLayerEmbedding, PerLayerInput
from zoo.core.config import Config
from zoo.models.gemma2 import Gemma2
from zoo.models.registry import register

_PER_LAYER = "hidden_size_per_layer_input"


@register("Gemma4ForCausalLM", model_type="gemma4_text")
class Gemma4(Gemma2):
    # These go unread where there are no per-layer embeddings, or no experts.
    harmless = ("vocab_size_per_layer_input", "num_experts", "top_k_experts")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        kinds = [self.layer_type(index) for index in range(self.depth)]
        self.attentions = GemmaAttentions(config, kinds, self.heads, self.causal)
        self.per_layer_size = config.size(_PER_LAYER) if config.get(_PER_LAYER) else 0
        self.takes_embeds = not self.per_layer_size  # each layer's row is looked up by the token's id

    @property
    def is_bidirectional(self) -> bool:
        return self.config.get("use_bidirectional_attention") == "all"

    def window(self, index: int) -> int | None:
        if not self.is_bidirectional or self.layer_type(index) == "full_attention":
            return super().window(index)
        # The stored window spans both sides, and transformers lets each see one token more than its half.
        return self.config.size("sliding_window") // 2 + 2

    def norm(self, at: Scope) -> nn.Module:
        return RMSNorm(at, self.width, self.config.number("rms_norm_eps"))

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        return self.with_per_layer_rows(at / "model", super().embedding(at, table))

    def with_per_layer_rows(self, at: Scope, embedding: nn.Module) -> nn.Module:
        if not self.per_layer_size:
            return embedding
        if (rows := self.config.size("vocab_size_per_layer_input")) < self.vocabulary:
            raise ValueError(f"vocab_size_per_layer_input={rows} is less than vocab_size={self.vocabulary}")
        sizes = {"width": self.width, "rows": rows, "depth": self.depth, "size": self.per_layer_size}
        eps, padding = self.config.number("rms_norm_eps"), self.config.get("pad_token_id")
        return PerLayerEmbedding(at, embedding, eps=eps, padding=padding, **sizes)

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return self.attentions(at, index, self.window(index))

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        inner = self.config.size("intermediate_size")
        if self.config.flag("use_double_wide_mlp") and index >= self.attentions.first_reader:
            inner *= 2
        return GatedMLP(at, self.width, inner, self.activation)

    def layer(self, at: Scope, index: int) -> nn.Module:
        (attention, mlp), after = self.blocks(at, index), "post_feedforward_layernorm"
        blocks: dict[str, nn.Module] = {
            "attention": self.residual(
                at, attention, before="input_layernorm", after="post_attention_layernorm"
            )
        }
        if self.config.flag("enable_moe_block"):
            blocks["mlp"] = self.residual(at, ExpertsBesideMLP(at, self.config, mlp), after=after)
        else:
            blocks["mlp"] = self.residual(at, mlp, before="pre_feedforward_layernorm", after=after)
        if self.per_layer_size:
            per_layer = PerLayerInput(at, index, self.width, self.per_layer_size, self.activation)
            blocks["per_layer"] = Residual(at, per_layer, after=self.norm(at / "post_per_layer_input_norm"))
        return Layer(**blocks, scalar=LayerScalar(at, "layer_scalar"))

    def unused(self, task: str) -> list[str]:
        # Some checkpoints keep key and value weights in the layers that read another's.
        readers = range(self.attentions.first_reader, self.depth)
        return [rf"(^|model\.)layers\.{index}\.self_attn\.[kv]_(proj|norm)\." for index in readers]

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        small = super().small(fields)
        sizes = {"global_head_dim": 2 * small["head_dim"], "vocab_size_per_layer_input": small["vocab_size"]}
        return sizes | {_PER_LAYER: 16} | small
