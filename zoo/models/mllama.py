"""Llama 3.2 Vision: Llama with gated layers between its own, in which the text attends to tiled images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from parallel.layers import Linear, VocabularyTable
from zoo.blocks import Embedding, Scope
from zoo.blocks.vision.cross import CrossAttention, CrossLayer, CrossPrompt, StateEmbedding, WhereSeeing
from zoo.blocks.vision.inputs import runs, salt, tensor
from zoo.blocks.vision.parts import TanhGated
from zoo.blocks.vision.tiles import TileTower, rows_per_tile, tiled_images
from zoo.core.config import Config
from zoo.core.prompt import Prompt
from zoo.models.llama import Llama
from zoo.models.registry import register
from zoo.models.vision_language import VisionLanguage
from zoo.text.tokenization.processors import ImageTokenizer
from zoo.text.tokenization.tokenizer import Tokenizer


@register("MllamaForConditionalGeneration", model_type="mllama")
class Mllama(VisionLanguage):
    processor = "MllamaProcessor"
    input_keys = ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask", "cross_attention_mask")
    small_tower: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_global_layers": 1,
        "attention_heads": 4,
        "image_size": 28,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 128,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.tied, self.input_vocabulary = False, self.vocabulary + 8  # the table is longer than the head
        self.crossing = [
            index for index in range(self.depth) if index in self.config.get("cross_attention_layers")
        ]
        if len(self.crossing) == self.depth:
            raise ValueError(f"the config's cross_attention_layers are all of its {self.depth} layers")

    @classmethod
    def text_family(cls, text: Config) -> type[Llama]:
        return Llama

    def table(self, at: Scope) -> VocabularyTable:
        return VocabularyTable(at / self.table_key, self.input_vocabulary, self.width)

    def reads(self, token: int) -> bool:
        return True

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        if not self.has_tower:
            return Embedding(at, table)
        projector = Linear(
            at / "multi_modal_projector", self.vision.size("vision_output_dim"), self.width, True
        )
        return StateEmbedding(
            at, self.width, Embedding(at, table), TileTower(at / "vision_model", self.vision), projector
        )

    def layer(self, at: Scope, index: int) -> nn.Module:
        if index not in self.crossing:
            return super().layer(at, index)
        if not self.has_tower:
            return CrossLayer()
        cross = CrossAttention(at / "cross_attn", self.width, self.heads, self.config.number("rms_norm_eps"))
        attention = TanhGated(at, "cross_attn_attn_gate", cross)
        mlp = TanhGated(at, "cross_attn_mlp_gate", WhereSeeing(self.text.mlp(at / "mlp", index)))
        return CrossLayer(
            attention=self.text.residual(at, attention, before="input_layernorm"),
            mlp=self.text.residual(at, mlp, before="post_attention_layernorm"),
        )

    def unused(self, task: str) -> list[str]:
        layers = [rf"language_model\.(model\.)?layers\.{index}\." for index in self.crossing]
        return [] if self.has_tower else super().unused(task) + layers

    def image_prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt:
        if not (images := tiled_images(self.vision, ids, inputs, self.image_token)):
            return Prompt(ids)
        tiles = self.vision.size("max_num_tiles")
        mask = tensor(inputs, "cross_attention_mask", len(ids), len(images), tiles)
        views = {span.start: seen for span, seen in runs(mask.flatten(1).bool().tolist())}
        rows = len(images) * tiles * rows_per_tile(self.vision)
        return CrossPrompt(ids, salt=salt(images, views), image_rows=rows, images=images, views=views)

    def tokenizer(self, folder: Path) -> Tokenizer:
        return ImageTokenizer(folder, self.processor, writes_bos=True)

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        small = super().small(fields)
        text = small["text_config"]
        text.setdefault("cross_attention_layers", list(range(1, text["num_hidden_layers"], 2)))
        text["bos_token_id"] = text["bos_token_id"] or 0  # transformers requires one
        return small
