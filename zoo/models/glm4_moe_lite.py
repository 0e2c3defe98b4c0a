"""GLM-4.7-Flash: DeepSeek V3, with a list of the layers that have experts."""

from zoo.models.deepseek_v3 import DeepseekV3
from zoo.models.registry import register


@register("Glm4MoeLiteForCausalLM", model_type="glm4_moe_lite")
class GLM4MoeLite(DeepseekV3):
    def is_dense(self, index: int) -> bool:
        return self.config.kinds("mlp_layer_types", self.depth, ("dense", "sparse"))[index] == "dense"
