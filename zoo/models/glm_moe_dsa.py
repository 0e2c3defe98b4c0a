"""GLM-5: DeepSeek V3.2, where some layers reuse the choice of the last indexer before them."""

from dataclasses import replace

from torch import nn

from zoo.blocks import DraftLayers, Scope, SharedChoice
from zoo.models.deepseek_v32 import DeepseekV32
from zoo.models.registry import register

_CHOICE = "chosen tokens"


@register("GlmMoeDsaForCausalLM", model_type="glm_moe_dsa")
class GLMMoeDSA(DeepseekV32):
    interleaved_indexer = True

    def indexer(self, at: Scope, index: int, shared_as: str | None = None) -> nn.Module:
        kinds = self.config.kinds("indexer_types", self.depth, ("full", "shared"))
        if kinds[0] == "shared":
            raise ValueError(
                "the config's indexer_types starts with 'shared', but no indexer comes before it"
            )
        if kinds[index] == "shared":
            return SharedChoice(_CHOICE, self.config.size("index_topk"))
        return super().indexer(at, index, _CHOICE if kinds[index + 1 : index + 2] == ["shared"] else None)

    def draft_layers(self) -> DraftLayers:
        """It has an indexer of its own."""
        kinds, usual = self.config.get("indexer_types"), super().draft_layers()
        return replace(usual, layers={usual.root: max(i for i, kind in enumerate(kinds) if kind == "full")})
