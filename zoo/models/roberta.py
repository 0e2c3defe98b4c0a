"""RoBERTa and XLM-RoBERTa: BERT with positions that count on from the padding id, and another classifier."""

from dataclasses import replace

from zoo.core.checks import whole_number
from zoo.core.config import Config
from zoo.models.bert import Bert
from zoo.models.registry import register


@register("RobertaModel", "RobertaForMaskedLM", "RobertaForSequenceClassification", model_type="roberta")
class Roberta(Bert):
    naming = replace(Bert.naming, prefix="roberta")
    table_key = "roberta.embeddings.word_embeddings"
    layers_key = "roberta.encoder.layer"
    value_keys = ("classifier.out_proj", "classifier")
    pooler_key = "classifier.dense"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        last = self.max_length - 1
        self.padding_id = whole_number("the config's pad_token_id", config.get("pad_token_id"), 0, last - 1)
        self.max_length = self.length_limit = last - self.padding_id


@register(
    "XLMRobertaModel",
    "XLMRobertaForMaskedLM",
    "XLMRobertaForSequenceClassification",
    model_type="xlm-roberta",
)
class XLMRoberta(Roberta):
    pass
