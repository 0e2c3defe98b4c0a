"""What an architecture's definition provides."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from loaders.names import Naming
from parallel.layers import VocabularyTable
from parallel.partition import Heads
from zoo.blocks import DraftLayers, Embedding, LanguageHead, Scope, Steps, ValueHead
from zoo.core.config import Config, recording_reads
from zoo.core.prompt import Prompt
from zoo.text.tokenization.tokenizer import Tokenizer


class Family:
    """Reads a config and composes blocks, giving each its checkpoint key.

    A definition needs `layer` and usually `final`. It has no forward pass, loading code or stage logic: the
    same methods build the model for serving, training and vLLM, at any layout. Except for `layer`, `at` is
    the root of the checkpoint's keys.
    """

    architectures: ClassVar[tuple[str, ...]]
    model_type: ClassVar[str]

    tasks: ClassVar[tuple[str, ...]] = ("generate", "embed", "value")  # the first is the usual one
    sees_images: ClassVar[bool] = False
    trains_padding: ClassVar[bool] = False  # whether looking up `pad_token_id` gives its row a gradient
    input_keys: ClassVar[tuple[str, ...]] = ()  # the entries of a processor's dict that `prompt` takes
    defaults: ClassVar[Mapping[str, Any]] = {}  # for fields that a config leaves out
    harmless: ClassVar[tuple[str, ...]] = ()  # fields that it does not read, and that change nothing

    # Where a checkpoint keeps the weights.
    naming: ClassVar[Naming] = Naming()
    table_key: ClassVar[str] = "model.embed_tokens"
    layers_key: ClassVar[str] = "model.layers"
    head_key: ClassVar[str] = "lm_head"
    value_keys: ClassVar[tuple[str, ...]] = ("score", "classifier")  # a fresh head gets the first

    def __init__(self, config: Config) -> None:
        self.config = config
        self.width = config.size("hidden_size")
        self.table_width = self.width
        self.depth = config.size("num_hidden_layers")
        self.vocabulary = config.size("vocab_size")
        self.input_vocabulary = self.vocabulary  # an image's placeholder may lie past what the head predicts
        self.max_length = config.size("max_position_embeddings")
        self.length_limit = self.max_length  # the most that `max_length=` may ask for
        self.takes_embeds = True  # whether a prompt's own embeddings can stand in for its ids
        self.tied = config.flag("tie_word_embeddings")
        self.causal = config.is_on("is_causal")

        query_heads = config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", query_heads)
        head_size = config.size("head_dim", self.width // query_heads)
        self.heads = Heads(query_heads, kv_heads, head_size)

    @property
    def hidden_width(self) -> int:
        """The width of the states between layers. It exceeds `width` with several residual streams."""
        return self.width

    def table(self, at: Scope) -> VocabularyTable:
        """The table of token embeddings. A tied one may be stored under the head's key instead."""
        alias = at / self.head_key if self.tied else None
        return VocabularyTable(at / self.table_key, self.vocabulary, self.table_width, alias)

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        """A module that turns a batch into the first layer's input."""
        return Embedding(at, table)

    def layer(self, at: Scope, index: int) -> nn.Module:
        """A module called with `(hidden, batch)`. `at` is the layer's own key."""
        raise NotImplementedError(f"{type(self).__name__} must define layer(at, index)")

    def final(self, at: Scope) -> nn.Module:
        """What follows the last layer, called with `hidden` alone."""
        return Steps()

    def head(self, at: Scope, table: VocabularyTable) -> LanguageHead:
        """The head that gives logits. `table` is the embedding's if the two are tied."""
        return LanguageHead(at, table)

    def value_head(self, at: Scope, key: str, labels: int, bias: bool) -> ValueHead:
        return ValueHead(at / key, self.table_width, labels, bias)

    def draft_layers(self) -> DraftLayers | None:
        """The layers for multi-token prediction that a checkpoint may have, for `draft="mtp"`."""
        return None

    def unused(self, task: str) -> list[str]:
        """Patterns for stored weights that `task` does without, besides the other tasks' heads."""
        return []

    def differences(self) -> list[str]:
        """A warning for each way in which this model computes with more precision than transformers."""
        return []

    def prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt:
        """A prompt from its checked ids and the other entries of a processor's dict."""
        if inputs:
            raise ValueError(f"{self.architectures[0]} takes text only, but was given {', '.join(inputs)}")
        return Prompt(ids)

    def tokenizer(self, folder: Path) -> Tokenizer:
        return Tokenizer(folder)

    @classmethod
    def complete(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        """A config's fields in their current spelling, with every default filled in.

        The defaults are `defaults`, then those of the nearest family that transformers has a config for.
        """
        fields = copy.deepcopy({**cls.defaults, **fields})
        Config(fields).check_counts()
        Config(fields).check_dtypes()
        config_class = _nearest_transformers_config(cls)
        if config_class is None:
            return fields
        completed = _completed_by(config_class, fields)
        completed["model_type"] = fields.get("model_type", cls.model_type)
        return completed

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The config of a model with random weights: `fields`, and small values for the sizes they omit."""
        heads = Config(fields).size("num_attention_heads", 8)
        sizes = {
            "hidden_size": 16 * heads,
            "intermediate_size": 256,
            "num_hidden_layers": 4,
            "vocab_size": 256,
            "num_attention_heads": heads,
            "max_position_embeddings": 2048,
        }
        return {**sizes, **fields}


def build_family(family_class: type[Family], fields: Mapping[str, Any], vision: bool = True) -> Family:
    """A family for a config's `fields`, without its vision tower unless `vision`.

    Its `config.reads` also gathers the reads of any further configs that the family makes for itself.
    """
    with recording_reads(set()):
        completed = family_class.complete(fields) | {"language_model_only": not vision}
        return family_class(Config(completed))


def transformers_config(model_type: Any) -> Any:
    """The config class that transformers has for a `model_type`, or None."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

    if isinstance(model_type, str) and model_type in CONFIG_MAPPING_NAMES:
        return CONFIG_MAPPING[model_type]
    return None


def _nearest_transformers_config(family_class: type[Family]) -> Any:
    """transformers' config class for the family, or else for the nearest of its base classes, or None."""
    for base in family_class.__mro__:
        if config_class := transformers_config(vars(base).get("model_type")):
            return config_class
    return None


def _completed_by(config_class: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """`fields` with the defaults of one of transformers' config classes.

    Such a class may have its own name for a standard field, as GPT-2 has `n_embd` for `hidden_size`. The
    result has both names.
    """
    class_names = config_class.attribute_map
    arguments = {class_names.get(name, name): value for name, value in fields.items()}
    try:
        completed = config_class(**arguments).to_dict()
    except Exception as error:  # its validators raise many types
        raise ValueError(f"the config is not valid: {_complaint(config_class, arguments, error)}") from None

    completed |= {standard: completed.get(class_name) for standard, class_name in class_names.items()}
    if "num_labels" in fields:  # transformers keeps only the labels' names
        completed["num_labels"] = fields["num_labels"]
    return completed


def _complaint(config_class: Any, arguments: Mapping[str, Any], error: Exception) -> str:
    """transformers' error on one line, with the field at fault in front if the error names none.

    The field at fault is the first without which the config is valid.
    """
    complaint = " ".join(str(error).split())
    if any(str(name) in complaint for name in arguments):
        return complaint
    for name, value in arguments.items():
        others = dict(arguments)
        del others[name]
        with suppress(Exception):
            config_class(**others).to_dict()
            return f"{name}={value!r:.80}: {complaint}"
    return complaint
