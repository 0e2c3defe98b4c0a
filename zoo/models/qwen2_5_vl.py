"""Qwen2-VL with RMS norms, gated MLPs and windows in its tower, and a time axis that follows the clock."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from zoo.blocks import GatedMLP, RMSNorm, Scope
from zoo.blocks.vision.inputs import tensor
from zoo.blocks.vision.qwen import QwenTower
from zoo.core.config import Config
from zoo.models.qwen2_vl import Qwen2VL
from zoo.models.registry import register

_MOST_SECONDS = 10**6


@register("Qwen2_5_VLForConditionalGeneration", model_type="qwen2_5_vl")
class Qwen25VL(Qwen2VL):
    processor = "Qwen2_5_VLProcessor"
    input_keys = (*Qwen2VL.input_keys, "second_per_grid_ts")
    small_tower: ClassVar[Mapping[str, Any]] = {
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 4,
        "fullatt_block_indexes": [1],
    }
    output_field = "out_hidden_size"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.tokens_per_second = self.vision.number("tokens_per_second")

    def tower(self, at: Scope) -> nn.Module:
        vision = self.vision
        width, inner = vision.size("hidden_size"), vision.size("intermediate_size")
        norm = partial(RMSNorm, width=width, eps=1e-6)
        mlp = partial(GatedMLP, width=width, inner=inner, activation=vision.text("hidden_act"), bias=True)
        window = vision.size("window_size")
        token = vision.size("spatial_merge_size") * vision.size("patch_size")
        if window < token:
            raise ValueError(f"the tower's window_size of {window} is less than a token's {token} pixels")
        unwindowed = vision.get("fullatt_block_indexes", ())
        return QwenTower(at / "visual", vision, (width, self.width), norm, mlp, window // token, unwindowed)

    def paces(self, inputs: Mapping[str, Any], videos: int) -> Sequence[float | Tensor]:
        seconds = tensor({"second_per_grid_ts": [1] * videos, **inputs}, "second_per_grid_ts", videos)
        if ((seconds < 0) | (seconds > _MOST_SECONDS)).any():
            raise ValueError(
                f"second_per_grid_ts is {seconds.tolist()}, but must be from 0 to {_MOST_SECONDS}"
            )
        return (seconds * self.tokens_per_second).unbind()
