"""ModernBERT: an encoder with rotary, a gated MLP, norms before each block, and a window in most layers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from parallel.layers import Linear, VocabularyTable
from zoo.blocks import (
    Attention,
    AttentionKeys,
    GatedMLP,
    Layer,
    LayerNorm,
    Residual,
    Rotary,
    Scope,
    Steps,
    ValueHead,
)
from zoo.blocks.encoder import EncoderEmbedding
from zoo.blocks.mlp import Activation
from zoo.core.checks import one_of
from zoo.core.config import Config
from zoo.models.encoder import Encoder
from zoo.models.registry import register


@register(
    "ModernBertModel", "ModernBertForMaskedLM", "ModernBertForSequenceClassification", model_type="modernbert"
)
class ModernBert(Encoder):
    # These are for the head that predicts masked tokens, or choose how the same values are computed.
    harmless = ("decoder_bias", "sparse_prediction", "sparse_pred_ignore_index", "deterministic_flash_attn")
    table_key = "model.embeddings.tok_embeddings"
    head_key = "decoder"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.length_limit = 2**27  # no table of positions runs out
        self.kinds = config.get("layer_types")
        if not isinstance(self.kinds, list) or len(self.kinds) != self.depth:
            raise ValueError(
                f"the config's layer_types is {self.kinds!r:.80}, but must list {self.depth} layers"
            )
        for kind in self.kinds:
            one_of("each of the config's layer_types", kind, ("full_attention", "sliding_attention"))
        self.rotaries = {kind: Rotary(config, self.heads.size, layer_type=kind) for kind in set(self.kinds)}
        self.window = config.size("local_attention") // 2 + 1  # half on each side, and the query itself
        self.pooling = one_of(
            "the config's classifier_pooling", config.text("classifier_pooling"), ("cls", "mean")
        )
        self.head_bias = config.flag("classifier_bias")
        self.head_activation = config.text("classifier_activation")

    def norm(self, at: Scope) -> nn.Module:
        return LayerNorm(at, self.width, self.config.number("norm_eps"), bias=self.config.flag("norm_bias"))

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        return EncoderEmbedding(at, table, norm=self.norm(at / "model.embeddings.norm"))

    def layer(self, at: Scope, index: int) -> nn.Module:
        config, kind = self.config, self.kinds[index]
        attention = Attention(
            at / "attn",
            self.width,
            self.heads,
            keys=AttentionKeys(qkv="Wqkv", out="Wo"),
            bias=config.flag("attention_bias"),
            rotary=self.rotaries[kind],
            window=self.window if kind == "sliding_attention" else None,
            causal=False,
        )
        inner, activation = config.size("intermediate_size"), config.text("hidden_activation")
        mlp = GatedMLP(
            at / "mlp", self.width, inner, activation, gate_up="Wi", down="Wo", bias=config.flag("mlp_bias")
        )
        # The embedding's norm serves the first attention too.
        return Layer(
            attention=Residual(at, attention, before=self.norm(at / "attn_norm") if index else None),
            mlp=Residual(at, mlp, before=self.norm(at / "mlp_norm")),
        )

    def final(self, at: Scope) -> nn.Module:
        return self.norm(at / "model.final_norm")

    def value_head(self, at: Scope, key: str, labels: int, bias: bool) -> ValueHead:
        dense = Linear(at / "head.dense", self.width, self.width, self.head_bias)
        before = Steps(dense, Activation(at, self.head_activation), self.norm(at / "head.norm"))
        scored = None if self.pooling == "mean" and not self.labels_tokens else 0
        return ValueHead(at / key, self.width, labels, bias=True, before=before, scored=scored)

    def unused(self, task: str) -> list[str]:
        return [r"^head\.(dense|norm)\."]

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        # The usual special tokens lie outside a small vocabulary.
        tokens = (f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep"))
        return dict.fromkeys(tokens) | super().small(fields)
