"""DistilBERT: BERT under other names, with no token types."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from parallel.layers import Linear, Table, VocabularyTable
from zoo.blocks import MLP, Attention, AttentionKeys, Layer, LayerNorm, Residual, Scope, Steps, ValueHead
from zoo.blocks.encoder import EncoderEmbedding
from zoo.models.bert import Bert
from zoo.models.encoder import Encoder
from zoo.models.registry import register


@register(
    "DistilBertModel", "DistilBertForMaskedLM", "DistilBertForSequenceClassification", model_type="distilbert"
)
class DistilBert(Encoder):
    harmless = ("sinusoidal_pos_embds",)  # it only says how the stored positions were made
    naming = replace(Bert.naming, prefix="distilbert")
    table_key = "distilbert.embeddings.word_embeddings"
    layers_key = "distilbert.transformer.layer"

    def norm(self, at: Scope) -> nn.Module:
        return LayerNorm(at, self.width, 1e-12)

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        at /= "distilbert.embeddings"
        positions = Table(at / "position_embeddings", self.max_length, self.width)
        return EncoderEmbedding(at, table, positions=positions, norm=self.norm(at / "LayerNorm"))

    def layer(self, at: Scope, index: int) -> nn.Module:
        keys = AttentionKeys(qkv=("q_lin", "k_lin", "v_lin"), out="out_lin")
        attention = Attention(at / "attention", self.width, self.heads, keys=keys, bias=True, causal=False)
        inner, activation = self.config.size("hidden_dim"), self.config.text("activation")
        mlp = MLP(at / "ffn", self.width, inner, activation, up="lin1", down="lin2")
        return Layer(
            attention=Residual(at, attention, around=self.norm(at / "sa_layer_norm")),
            mlp=Residual(at, mlp, around=self.norm(at / "output_layer_norm")),
        )

    def value_head(self, at: Scope, key: str, labels: int, bias: bool) -> ValueHead:
        pooler = None
        if not self.labels_tokens:
            pooler = Steps(Linear(at / "pre_classifier", self.width, self.width, bias=True), nn.ReLU())
        return ValueHead(at / key, self.width, labels, bias=True, before=pooler, scored=0)

    def unused(self, task: str) -> list[str]:
        return [r"^(vocab_(transform|layer_norm|projector)|qa_outputs|pre_classifier)\."]

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"hidden_dim": 256, **super().small(fields)}
