"""Pixtral's tower, for images of any size, with its patches merged in squares, before Mistral."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from zoo.blocks import Scope
from zoo.blocks.vision.inputs import ImagePrompt, salt
from zoo.blocks.vision.parts import Projector
from zoo.blocks.vision.pixtral import MergedPatches, PixtralTower, sized_images
from zoo.core.config import Config
from zoo.core.prompt import Prompt
from zoo.models.registry import register
from zoo.models.vision_language import VisionLanguage
from zoo.text.tokenization.pixtral import PixtralTokenizer
from zoo.text.tokenization.tokenizer import Tokenizer


@register("Mistral3ForConditionalGeneration", model_type="mistral3")
class Mistral3(VisionLanguage):
    processor, usual_text = "PixtralProcessor", "mistral"
    input_keys = ("pixel_values", "image_sizes")
    harmless = ("image_size",)  # the tower has no table of positions

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.merge = config.size("spatial_merge_size")

    def tower(self, at: Scope) -> nn.Module:
        config, width = self.config, self.vision.size("hidden_size")
        projector_at = at / "multi_modal_projector"
        taken, states = config.get("vision_feature_layer"), self.vision.size("num_hidden_layers") + 1
        if type(taken) is not int or not -states <= taken < states:
            raise ValueError(
                f"the config's vision_feature_layer is {taken!r}, but must be one of {states} states"
            )
        tower = PixtralTower(at / "vision_tower", self.vision, taken % states)
        activation, bias = config.text("projector_hidden_act"), config.flag("multimodal_projector_bias")
        projector = Projector(
            projector_at, ("linear_1", "linear_2"), (width, self.width, self.width), activation, bias
        )
        eps = config.number("rms_norm_eps")
        return MergedPatches(projector_at, tower, projector, width=width, merge=self.merge, eps=eps)

    def image_prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt:
        images = sized_images(self.vision, ids, inputs, self.image_token, self.merge)
        return ImagePrompt(ids, salt=salt(images), images=images) if images else Prompt(ids)

    def tokenizer(self, folder: Path) -> Tokenizer:
        return PixtralTokenizer(folder, self.processor, self.vision.size("patch_size") * self.merge)

    @classmethod
    def complete(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        completed = super().complete(fields)
        # Configs from transformers 4 leave this to the language model, and 5 would fill in true.
        tied = fields.get("tie_word_embeddings", completed["text_config"].get("tie_word_embeddings"))
        return completed | {"tie_word_embeddings": tied}
