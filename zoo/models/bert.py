"""BERT: an encoder with token types, learned positions, and a norm after each residual sum."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from loaders.names import Naming
from parallel.layers import Linear, Table, VocabularyTable
from zoo.blocks import MLP, Attention, AttentionKeys, Layer, LayerNorm, Residual, Scope, Steps, ValueHead
from zoo.blocks.encoder import EncoderEmbedding, TypedPrompt
from zoo.core.checks import one_of, whole_number
from zoo.core.config import Config
from zoo.core.prompt import Prompt
from zoo.models.encoder import Encoder
from zoo.models.registry import register


@register("BertModel", "BertForMaskedLM", "BertForSequenceClassification", model_type="bert")
class Bert(Encoder):
    naming = Naming(
        prefix="bert",
        renames={r"\.gamma$": ".weight", r"\.beta$": ".bias"},
        ignored=(r"embeddings\.(position|token_type)_ids$",),
    )
    table_key = "bert.embeddings.word_embeddings"
    layers_key = "bert.encoder.layer"
    pooler_key = "bert.pooler.dense"
    attention_norm_key = "attention.output"
    has_token_types = True
    padding_id: int | None = None  # if positions skip it

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        positions = config.text("position_embedding_type", "absolute")
        one_of("the config's position_embedding_type", positions, ["absolute"])
        self.token_types = config.size("type_vocab_size") if self.has_token_types else 0

    def is_decoder(self) -> bool:
        return self.config.flag("is_decoder")

    def norm(self, at: Scope) -> nn.Module:
        return LayerNorm(at / "LayerNorm", self.width, self.config.number("layer_norm_eps"))

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        at = at / self.naming.prefix / "embeddings"
        types = Table(at / "token_type_embeddings", self.token_types, self.width)
        positions = Table(at / "position_embeddings", self.config.size("max_position_embeddings"), self.width)
        positions.padding_id = self.padding_id
        return EncoderEmbedding(
            at, table, types=types, positions=positions, norm=self.norm(at), padding_id=self.padding_id
        )

    def attention(self, at: Scope) -> nn.Module:
        keys = AttentionKeys(qkv=("self.query", "self.key", "self.value"), out="output.dense")
        return Attention(at, self.width, self.heads, keys=keys, bias=True, causal=self.causal)

    def layer(self, at: Scope, index: int) -> nn.Module:
        attention = self.attention(at / "attention")
        inner, activation = self.config.size("intermediate_size"), self.config.text("hidden_act")
        mlp = MLP(at, self.width, inner, activation, up="intermediate.dense", down="output.dense")
        return Layer(
            attention=Residual(at, attention, around=self.norm(at / self.attention_norm_key)),
            mlp=Residual(at, mlp, around=self.norm(at / "output")),
        )

    def value_head(self, at: Scope, key: str, labels: int, bias: bool) -> ValueHead:
        if self.labels_tokens:
            return ValueHead(at / "classifier", self.width, labels, bias=True, scored=0)
        pooler = Steps(Linear(at / self.pooler_key, self.width, self.width, bias=True), nn.Tanh())
        return ValueHead(at / key, self.width, labels, bias=True, before=pooler, scored=0)

    def unused(self, task: str) -> list[str]:
        heads = (
            r"^(cls|lm_head|qa_outputs|classifier)\." if task == "embed" else r"^(cls|lm_head|qa_outputs)\."
        )
        return [heads, r"(^|\.)pooler\.dense\."]

    def prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt:
        plain = super().prompt(ids, inputs)
        if (types := inputs.get("token_type_ids")) is None or not self.has_token_types:
            return plain
        if len(types) != len(ids):
            raise ValueError(f"a prompt has {len(ids)} tokens, but {len(types)} token_type_ids")
        for kind in set(types):
            whole_number("a token type", kind, 0, self.token_types - 1)
        return TypedPrompt(ids, token_types=types)
