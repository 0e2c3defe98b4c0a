"""SigLIP, pooled, before Gemma 3. An image's tokens see each other in both directions."""

import math
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from parallel.layers import Product
from parallel.placement import Placement
from zoo.blocks import RMSNorm, Scope
from zoo.blocks.vision.clip import ClipTower, patches_per_side, square_images
from zoo.blocks.vision.inputs import ImagePrompt, reach_within, salt
from zoo.core.config import Config
from zoo.core.prompt import Prompt
from zoo.models.registry import register
from zoo.models.vision_language import VisionLanguage


@register("Gemma3ForConditionalGeneration", model_type="gemma3")
class Gemma3Vision(VisionLanguage):
    processor, usual_text = "Gemma3Processor", "gemma3_text"
    input_keys = ("pixel_values", "token_type_ids")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.config.refuse("use_bidirectional_attention")
        self.side, self.tokens_each = patches_per_side(self.vision), config.size("mm_tokens_per_image")
        self.pooled = self.side // math.isqrt(self.tokens_each)
        if not self.pooled or (self.side // self.pooled) ** 2 != self.tokens_each:
            raise ValueError(
                f"{self.side} x {self.side} patches do not pool into mm_tokens_per_image={self.tokens_each}"
            )

    def tower(self, at: Scope) -> nn.Module:
        projector_at = at / "multi_modal_projector"
        width, eps = self.vision.size("hidden_size"), self.vision.number("layer_norm_eps")
        norm = RMSNorm(projector_at / "mm_soft_emb_norm", width, eps, offset=1.0)
        matrix = projector_at.stored_transposed().region("mm_input_projection_weight", self.width, width)
        projection = Product(projector_at, Placement.of(matrix))
        return nn.Sequential(ClipTower(at, self.vision), _Pool(self.side, self.pooled), norm, projection)

    def image_prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt:
        images = square_images(self.vision, ids, inputs, self.image_token, self.tokens_each)
        marks = [int(token == self.image_token) for token in ids]
        if (types := inputs.get("token_type_ids", marks)) != marks:
            raise ValueError(f"token_type_ids must be 1 at image placeholders and 0 elsewhere: {types!r:.80}")
        if not images:
            return Prompt(ids)
        return ImagePrompt(ids, reach=reach_within(images), salt=salt(images), images=images)

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"mm_tokens_per_image": 4} | super().small(fields)


class _Pool(nn.Module):
    """The mean of each square of `size` by `size` patches, in an image of `side` by `side`."""

    def __init__(self, side: int, size: int) -> None:
        super().__init__()
        self.side, self.size = side, size

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x.T.reshape(-1, self.side, self.side), self.size).flatten(1).T.contiguous()
