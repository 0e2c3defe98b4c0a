"""MPNet: RoBERTa with no token types, and a bias on attention scores that depends on the distance."""

from dataclasses import replace

from torch import nn

from parallel.layers import Table, VocabularyTable
from zoo.blocks import AttentionOutput, ComposedAttention, Projections, RelativeAttention, RelativeBias, Scope
from zoo.blocks.encoder import EncoderEmbedding
from zoo.core.checks import one_of, whole_number
from zoo.core.config import Config
from zoo.models.bert import Bert
from zoo.models.registry import register
from zoo.models.roberta import Roberta

# MPNet's code fixes these, whatever the config says.
BUCKETS, MAX_DISTANCE, PADDING_ID = 32, 128, 1


@register("MPNetModel", "MPNetForMaskedLM", "MPNetForSequenceClassification", model_type="mpnet")
class MPNet(Bert):
    naming = replace(Bert.naming, prefix="mpnet")
    table_key = "mpnet.embeddings.word_embeddings"
    layers_key = "mpnet.encoder.layer"
    value_keys, pooler_key = Roberta.value_keys, Roberta.pooler_key
    attention_norm_key = "attention"
    has_token_types = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        name = "relative_attention_num_buckets"
        one_of(f"the config's {name}", config.size(name), [BUCKETS])
        self.positions = whole_number("the config's max_position_embeddings", self.max_length, PADDING_ID + 2)
        self.max_length = self.length_limit = self.positions - PADDING_ID - 1

    def is_decoder(self) -> bool:
        return False

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        bias = RelativeBias(at / "mpnet.encoder.relative_attention_bias", self.heads, BUCKETS)
        at /= "mpnet.embeddings"
        positions = Table(at / "position_embeddings", self.positions, self.width)
        positions.padding_id = PADDING_ID
        return EncoderEmbedding(
            at, table, positions=positions, norm=self.norm(at), padding_id=PADDING_ID, then=bias
        )

    def attention(self, at: Scope) -> nn.Module:
        at /= "attn"
        projections = Projections(at, self.width, self.heads, keys=("q", "k", "v"), bias=True)
        mixer = RelativeAttention(self.heads, BUCKETS, MAX_DISTANCE)
        return ComposedAttention(
            at, projections, mixer, AttentionOutput(at / "o", self.width, self.heads, True)
        )
