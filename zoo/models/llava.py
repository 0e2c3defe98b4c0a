"""A CLIP or SigLIP tower, some of whose states a small MLP turns into a language model's input."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from zoo.blocks import Scope
from zoo.blocks.vision.clip import CLIP, ClipTower, patches_per_side, square_images
from zoo.blocks.vision.inputs import ImagePrompt, salt
from zoo.blocks.vision.parts import Projector
from zoo.core.config import Config
from zoo.core.prompt import Prompt
from zoo.models.registry import register
from zoo.models.vision_language import VisionLanguage
from zoo.text.tokenization.processors import ImageTokenizer
from zoo.text.tokenization.tokenizer import Tokenizer


@register("LlavaForConditionalGeneration", model_type="llava")
class Llava(VisionLanguage):
    processor, usual_text = "LlavaProcessor", "llama"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.strategy = config.text("vision_feature_select_strategy")
        if self.strategy not in ("default", "full"):
            raise ValueError(
                f"the config's vision_feature_select_strategy {self.strategy!r} is not supported"
            )
        self.class_tokens = int(self.vision.text("model_type") == CLIP)
        self.dropped = int(self.strategy == "default")

    def feature_layers(self) -> list[int]:
        named, states = self.config.get("vision_feature_layer"), self.vision.size("num_hidden_layers") + 1
        layers = named if isinstance(named, list) else [named]
        if not layers or any(type(layer) is not int or not -states <= layer < states for layer in layers):
            raise ValueError(f"the config's vision_feature_layer is {named!r}, but there are {states} states")
        return [layer % states for layer in layers]

    def tower(self, at: Scope) -> nn.Module:
        layers = self.feature_layers()
        projector = Projector(
            at / "multi_modal_projector",
            ("linear_1", "linear_2"),
            (self.vision.size("hidden_size") * len(layers), self.width, self.width),
            self.config.text("projector_hidden_act"),
            self.config.flag("multimodal_projector_bias"),
        )
        return nn.Sequential(ClipTower(at, self.vision, layers), _Drop(self.dropped), projector)

    def image_prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt:
        tokens = patches_per_side(self.vision) ** 2 + self.class_tokens - self.dropped
        images = square_images(self.vision, ids, inputs, self.image_token, tokens)
        return ImagePrompt(ids, salt=salt(images), images=images) if images else Prompt(ids)

    def tokenizer(self, folder: Path) -> Tokenizer:
        # The first processors' files lack these.
        return ImageTokenizer(
            folder,
            self.processor,
            patch_size=self.vision.size("patch_size"),
            vision_feature_select_strategy=self.strategy,
            num_additional_image_tokens=self.class_tokens,
        )


class _Drop(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows

    def forward(self, x: Tensor) -> Tensor:
        return x[self.rows :]
