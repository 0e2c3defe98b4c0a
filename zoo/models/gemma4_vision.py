"""A tower for images and videos of any shape, before Gemma 4. Audio is refused."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from parallel.layers import VocabularyTable
from zoo.blocks import Embedding, Scope
from zoo.blocks.vision.gemma import GemmaTower, padded_images
from zoo.blocks.vision.inputs import ImagePrompt, reach_within, salt
from zoo.blocks.vision.parts import PlaceholdersAs
from zoo.core.config import Config
from zoo.core.prompt import Prompt
from zoo.models.gemma import Gemma
from zoo.models.gemma4 import Gemma4
from zoo.models.llama import Llama
from zoo.models.registry import register
from zoo.models.vision_language import UnderModel
from zoo.text.tokenization.processors import ImageTokenizer
from zoo.text.tokenization.tokenizer import Tokenizer


@register("Gemma4ForConditionalGeneration", model_type="gemma4")
class Gemma4Vision(UnderModel):
    text: Gemma4
    processor = "Gemma4Processor"
    input_keys = (
        "pixel_values",
        "image_position_ids",
        "pixel_values_videos",
        "video_position_ids",
        "num_frames_per_video",
    )
    harmless = ("audio_config", *Gemma4.harmless)
    small_tower: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "position_embedding_size": 1024,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.has_tower &= bool(self.vision.fields)
        self.video_token, self.audio_token = self.token("video_token_id"), self.token("audio_token_id")

    @classmethod
    def text_family(cls, text: Config) -> type[Llama]:
        return Gemma4

    def tower(self, at: Scope) -> nn.Module:
        return GemmaTower(at / "model", self.vision, self.width)

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        words = Gemma.embedding(self.text, at, table)  # the per-layer rows must see the images
        assert isinstance(words, Embedding)
        merged = self.with_images(at, words) if self.has_tower else words
        rows = self.text.with_per_layer_rows(at / "model.language_model", merged)
        return PlaceholdersAs(
            self.token("pad_token_id"), [self.image_token, self.video_token, self.audio_token], rows
        )

    def unused(self, task: str) -> list[str]:
        return [*super().unused(task), r"(^|\.)(audio_tower|embed_audio)\."]

    def prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt:
        sounds = [key for key in inputs if key.startswith("input_features")]
        if sounds or self.audio_token in ids:
            audio = sounds[0] if sounds else f"its placeholder (token {self.audio_token})"
            raise ValueError(f"{self.architectures[0]} takes no audio in zoo, but the prompt has {audio}")
        return super().prompt(ids, inputs)

    def reads(self, token: int) -> bool:
        return token in (self.image_token, self.video_token)

    def image_prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt:
        if not self.vision.fields:
            return Prompt(ids)
        images = padded_images(self.vision, ids, inputs, self.image_token, "image")
        if not (images := images + padded_images(self.vision, ids, inputs, self.video_token, "video")):
            return Prompt(ids)
        sees_ahead = self.config.get("use_bidirectional_attention") == "vision"
        return ImagePrompt(
            ids, reach=reach_within(images) if sees_ahead else None, salt=salt(images), images=images
        )

    def tokenizer(self, folder: Path) -> Tokenizer:
        return ImageTokenizer(folder, self.processor, feature_extractor=None, video_processor=None)

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        small = super().small(fields)
        text = small["text_config"]
        text["pad_token_id"] = text["pad_token_id"] or 0
        return {"video_token_id": text["vocab_size"] - 2, "audio_token_id": text["vocab_size"] - 3} | small
