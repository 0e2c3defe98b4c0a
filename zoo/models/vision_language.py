"""What the vision-language families share: a text family's definition, with a tower in its embedding."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from loaders.names import Naming
from parallel.layers import VocabularyTable
from zoo.blocks import DraftLayers, Embedding, LanguageHead, Scope
from zoo.blocks.vision.parts import ImageEmbedding
from zoo.core.config import Config
from zoo.core.prompt import Prompt
from zoo.definition.family import Family
from zoo.models import registry
from zoo.models.llama import Llama
from zoo.text.tokenization.processors import ImageTokenizer
from zoo.text.tokenization.tokenizer import Tokenizer

# A processor may add these, and they say nothing that the ids and the pixels do not.
_REDUNDANT = (
    *("labels", "token_type_ids", "mm_token_type_ids", "image_sizes", "num_crops", "num_tiles"),
    *("num_soft_tokens_per_image", "num_soft_tokens_per_video", "video_metadata"),
)
_TOWER_KEYS = r"(^|\.)(vision_tower|vision_model|visual|multi_modal_projector|embed_vision)\."


class VisionLanguage(Family):
    """A definition gives `tower` and `image_prompt`. The keys are those of the released checkpoints."""

    processor: ClassVar[str]  # the name of its class in transformers
    usual_text: ClassVar[str]  # the model_type of a text_config that names none

    sees_images = True
    input_keys: ClassVar[tuple[str, ...]] = ("pixel_values",)
    table_key = "language_model.model.embed_tokens"
    layers_key = "language_model.model.layers"
    head_key = "language_model.lm_head"
    naming = Naming(
        renames={
            r"^model\.(?=vision_|multi_modal_|language_model)": "",
            r"^language_model\.(?!model\.|lm_head)": "language_model.model.",
            r"^lm_head": "language_model.lm_head",
            r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model.",
        },
        ignored=(*Naming.ignored, r"embeddings\.position_ids$"),
    )
    small_tower: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "image_size": 56,
        "patch_size": 14,
    }

    def __init__(self, config: Config) -> None:
        text = config.section("text_config")
        self.text = self.text_family(text)(text)
        outer = {name: config.get(name, text.get(name)) for name in ("eos_token_id", "tie_word_embeddings")}
        super().__init__(Config(config.fields | text.fields | outer))
        self.max_length, self.length_limit = self.text.max_length, self.text.length_limit
        self.takes_embeds = self.text.takes_embeds
        self.vision = config.section("vision_config")
        self.has_tower = not config.flag("language_model_only")
        self.image_token = self.token("image_token_id")
        self.input_vocabulary = max(self.vocabulary, self.image_token + 1)

    def token(self, name: str) -> int:
        return 0 if self.config.get(name) == 0 else self.config.size(name)

    @classmethod
    def text_family(cls, text: Config) -> type[Llama]:
        kind = registry.find(name := text.text("model_type", cls.usual_text))
        if kind is None or not issubclass(kind, Llama) or kind.layers_key != Llama.layers_key:
            raise ValueError(f"{cls.architectures[0]} cannot have a language model of the type {name!r}")
        return kind

    def tower(self, at: Scope) -> nn.Module:
        """From an image's pixels and details to rows as wide as the language model."""
        raise NotImplementedError(f"{type(self).__name__} must define tower(at)")

    def image_prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt:
        """`prompt`, once the keys of `inputs` are known to be good. There may be no images."""
        raise NotImplementedError(f"{type(self).__name__} must define image_prompt(ids, inputs)")

    def text_root(self, at: Scope) -> Scope:
        return at / "language_model"

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        words = self.text.embedding(self.text_root(at), table)
        assert isinstance(words, Embedding)
        return self.with_images(at, words) if self.has_tower else words

    def with_images(self, at: Scope, words: Embedding) -> nn.Module:
        return ImageEmbedding(words, self.tower(at))

    def layer(self, at: Scope, index: int) -> nn.Module:
        return self.text.layer(at, index)

    def final(self, at: Scope) -> nn.Module:
        return self.text.final(self.text_root(at))

    def head(self, at: Scope, table: VocabularyTable) -> LanguageHead:
        return self.text.head(self.text_root(at), table)

    def draft_layers(self) -> DraftLayers | None:
        return self.text.draft_layers()

    def unused(self, task: str) -> list[str]:
        return [*self.text.unused(task), *([] if self.has_tower else [_TOWER_KEYS])]

    def differences(self) -> list[str]:
        return self.text.differences()

    def prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt:
        if unknown := [key for key in inputs if key not in (*self.input_keys, *_REDUNDANT)]:
            raise ValueError(
                f"{self.architectures[0]} takes {', '.join(self.input_keys)}, but was given {unknown[0]}"
            )
        if not self.has_tower and any(key.startswith("pixel_values") for key in inputs):
            cause = "was loaded with vision=False" if self.vision.fields else "has no vision_config"
            raise ValueError(f"the model {cause}, so it takes no images")
        if strays := [token for token in ids if token >= self.vocabulary and not self.reads(token)]:
            raise ValueError(f"the token id {strays[0]} is outside the vocabulary of {self.vocabulary}")
        return self.image_prompt(ids, inputs)

    def reads(self, token: int) -> bool:
        """Whether a prompt may hold this id from past the head's vocabulary."""
        return token == self.image_token

    def tokenizer(self, folder: Path) -> Tokenizer:
        return ImageTokenizer(folder, self.processor)

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        overrides = Config(fields)
        # Sizes that are given outside text_config are meant for it.
        outside = {name: value for name, value in fields.items() if name in Llama.small({})}
        text = outside | overrides.section("text_config").fields
        text = cls.text_family(Config(text)).small(text)
        vision = {**cls.small_tower, **overrides.section("vision_config").fields}
        named = {"image_token_index", "image_token_id"} & fields.keys()
        token = {} if named else {"image_token_id": Config(text).size("vocab_size") - 1}
        return {**token, **fields, "text_config": text, "vision_config": vision}


class UnderModel(VisionLanguage):
    """For families released with the names of transformers 5, where all but the head is in `model`."""

    table_key = "model.language_model.embed_tokens"
    layers_key = "model.language_model.layers"
    head_key = "lm_head"
    naming = Naming(ignored=(r"\.inv_freq$",))

    def final(self, at: Scope) -> nn.Module:
        return self.text.norm(at / "model.language_model.norm")
