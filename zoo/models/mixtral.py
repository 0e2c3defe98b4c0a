"""Mistral with a mixture of experts in place of each MLP."""

from typing import Any

from torch import nn

from loaders.names import Naming
from zoo.blocks import Experts, Scope
from zoo.models.mistral import Mistral
from zoo.models.registry import register


@register("MixtralForCausalLM", model_type="mixtral")
class Mixtral(Mistral):
    naming = Naming(renames={r"\.mlp\.": ".block_sparse_moe."})
    block_keys = ("self_attn", "block_sparse_moe")

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return Experts(
            at,
            self.width,
            self.config.size("intermediate_size"),
            self.activation,
            count=self.config.size("num_local_experts"),
            chosen=self.config.size("num_experts_per_tok"),
            keys=("w1", "w3", "w2"),
        )
