"""Qwen2-VL over Qwen3, with interleaved axes and features from inside its tower added after early layers."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from torch import nn

from zoo.blocks import Embedding, Layer, Rotary, Scope
from zoo.blocks.positions.axes import InterleavedAxesRotary
from zoo.blocks.vision.deepstack import DeepstackAddition, DeepstackEmbedding
from zoo.blocks.vision.qwen3 import Qwen3Tower, tapped_layers
from zoo.core.config import Config
from zoo.models.llama import Llama
from zoo.models.qwen2_vl import Qwen2VL
from zoo.models.qwen3 import Qwen3
from zoo.models.registry import register
from zoo.models.vision_language import UnderModel


class Qwen3VLText(Qwen3):
    windowed = False

    @cached_property
    def rotary(self) -> Rotary:
        return InterleavedAxesRotary(self.config, self.heads.size, (24, 20, 20))


@register("Qwen3VLForConditionalGeneration", model_type="qwen3_vl")
class Qwen3VL(UnderModel, Qwen2VL):
    processor = "Qwen3VLProcessor"
    small_tower: ClassVar[Mapping[str, Any]] = {
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 4,
        "deepstack_visual_indexes": [0],
    }
    output_field = "out_hidden_size"
    frames_apart = True

    @classmethod
    def text_family(cls, text: Config) -> type[Llama]:
        return Qwen3VLText

    @cached_property
    def tapped(self) -> list[int]:
        """The tower's layers whose states follow the text's first layers."""
        return tapped_layers(self.vision) if self.has_tower else []

    def tower(self, at: Scope) -> nn.Module:
        return Qwen3Tower(at / "model.visual", self.vision, self.width, self.tapped)

    def with_images(self, at: Scope, words: Embedding) -> nn.Module:
        if not self.tapped:
            return super().with_images(at, words)
        return DeepstackEmbedding(at, words, self.tower(at), self.width, len(self.tapped))

    def layer(self, at: Scope, index: int) -> nn.Module:
        layer = super().layer(at, index)
        if index >= len(self.tapped):
            return layer
        return Layer(**dict(layer.named_children()), deepstack=DeepstackAddition(at, index))
