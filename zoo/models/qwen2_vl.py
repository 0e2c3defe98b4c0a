"""A tower for images and videos of any size, before Qwen2 with rotary on three axes."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

from torch import Tensor, nn

from loaders.names import Naming
from zoo.blocks import MLP, LayerNorm, Rotary, Scope
from zoo.blocks.positions.axes import ThreeAxisRotary
from zoo.blocks.vision.grids import gridded_images, token_axes
from zoo.blocks.vision.inputs import ImagePrompt, salt
from zoo.blocks.vision.qwen import QwenTower
from zoo.core.config import Config
from zoo.core.prompt import Prompt
from zoo.definition.family import Family
from zoo.models.llama import Llama
from zoo.models.qwen2 import Qwen2
from zoo.models.registry import register
from zoo.models.vision_language import VisionLanguage


class _Text(Qwen2):
    @cached_property
    def rotary(self) -> Rotary:
        return ThreeAxisRotary(self.config, self.heads.size)

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        small = super().small(fields)
        pairs = small["head_dim"] // 2
        sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
        return {"rope_parameters": {"rope_type": "default", "mrope_section": sections}} | small


@register("Qwen2VLForConditionalGeneration", model_type="qwen2_vl")
class Qwen2VL(VisionLanguage):
    processor = "Qwen2VLProcessor"
    input_keys: ClassVar[tuple[str, ...]] = (
        "pixel_values",
        "image_grid_thw",
        "pixel_values_videos",
        "video_grid_thw",
    )
    table_key, layers_key, head_key = Family.table_key, Family.layers_key, Family.head_key
    naming = Naming(
        renames={r"^(model\.)?language_model\.": "model.", r"^model\.visual\.": "visual."},
        ignored=(r"\.inv_freq$",),
    )
    small_tower: ClassVar[Mapping[str, Any]] = {"depth": 2, "embed_dim": 64, "num_heads": 4}
    output_field: ClassVar[str] = "hidden_size"  # of vision_config
    frames_apart: ClassVar[bool] = False  # whether each frame of a video has a run of placeholders

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.video_token = self.token("video_token_id")

    @classmethod
    def text_family(cls, text: Config) -> type[Llama]:
        return _Text

    def text_root(self, at: Scope) -> Scope:
        return at

    def tower(self, at: Scope) -> nn.Module:
        width, activation = self.vision.size("embed_dim"), self.vision.text("hidden_act")
        inner = int(width * self.vision.number("mlp_ratio"))
        norm = partial(LayerNorm, width=width, eps=1e-6)
        mlp = partial(MLP, width=width, inner=inner, activation=activation, up="fc1", down="fc2")
        return QwenTower(at / "visual", self.vision, (width, self.width), norm, mlp)

    def paces(self, inputs: Mapping[str, Any], videos: int) -> Sequence[float | Tensor]:
        """For each video, how far the time axis moves from one frame of its grid to the next."""
        return [1] * videos

    def image_prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt:
        stills = gridded_images(self.vision, ids, inputs, self.image_token, "image")
        videos = gridded_images(self.vision, ids, inputs, self.video_token, "video", self.frames_apart)
        if not (images := stills + videos):
            return Prompt(ids)
        axes = token_axes(images, [*[1] * len(stills), *self.paces(inputs, len(videos))])
        return ImagePrompt(ids, salt=salt(images, axes), axes=axes, images=images)

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        small = super().small(fields)
        text = small["text_config"]
        small["vision_config"].setdefault(cls.output_field, text["hidden_size"])
        return {"video_token_id": text["vocab_size"] - 2} | small
