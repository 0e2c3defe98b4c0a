"""Qwen3-VL with a mixture of experts in place of some or all MLPs."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from zoo.blocks import Scope
from zoo.core.config import Config
from zoo.models.llama import Llama
from zoo.models.qwen3_moe import Qwen3Moe
from zoo.models.qwen3_vl import Qwen3VL, Qwen3VLText
from zoo.models.registry import register


class _Text(Qwen3VLText, Qwen3Moe):
    def experts(self, at: Scope, **parts: Any) -> nn.Module:
        if not self.config.flag("norm_topk_prob", True):
            raise ValueError(
                "the config's norm_topk_prob=False is not supported: this model always normalises"
            )
        return super().experts(at, normalize=True, keys=None)


@register("Qwen3VLMoeForConditionalGeneration", model_type="qwen3_vl_moe")
class Qwen3VLMoe(Qwen3VL):
    @classmethod
    def text_family(cls, text: Config) -> type[Llama]:
        return _Text

    @classmethod
    def complete(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        fields = super().complete(fields)
        text = fields["text_config"]
        # transformers reports the count under its other name.
        return fields | {"text_config": {"num_experts": text.get("num_local_experts")} | text}
