"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without positions, an MLP or experts."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from loaders.names import Naming
from zoo import blocks
from zoo.blocks import Scope
from zoo.core.config import Config
from zoo.definition.family import Family
from zoo.models.registry import register

_INITIALISERS = ("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual")
_TUNING = ("chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap")
_DRAFT = ("num_nextn_predict_layers", "mtp_layers_block_type", "mtp_hybrid_override_pattern")
_UNUSED = ("expand", "rope_theta", "partial_rotary_factor", "norm_eps", "rms_norm_eps", "attention_head_dim")


@register("NemotronHForCausalLM", model_type="nemotron_h")
class NemotronH(Family):
    trains_padding = True
    table_key, layers_key = "backbone.embeddings", "backbone.layers"
    naming = Naming("backbone", {r"^model\.": "backbone."})
    harmless = (*_INITIALISERS, *_TUNING, *_DRAFT, *_UNUSED)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.length_limit = 2**27  # it has no positions to run out of

    def mamba(self, at: Scope) -> nn.Module:
        config = self.config
        sizes = ("n_groups", "ssm_state_size", "mamba_num_heads", "mamba_head_dim")
        limits = config.get("time_step_limit")
        if len(limits) != 2 or not 0 <= limits[0] <= limits[1]:
            raise ValueError(f"the config's time_step_limit is {limits!r}, but must be a least and a most")
        return blocks.Mamba2(
            at,
            self.width,
            blocks.RecurrentHeads(*map(config.size, sizes)),
            length=config.size("conv_kernel"),
            eps=config.number("layer_norm_epsilon"),
            activation=config.text("mamba_hidden_act"),
            bias=config.flag("use_bias"),
            convolution_bias=config.flag("use_conv_bias"),
            step_limits=(limits[0], limits[1]),
        )

    def attention(self, at: Scope) -> nn.Module:
        return blocks.Attention(at, self.width, self.heads, causal=self.causal)

    def mlp(self, at: Scope, size: str = "intermediate_size") -> nn.Module:
        config = self.config
        inner, activation, bias = config.size(size), config.text("mlp_hidden_act"), config.flag("mlp_bias")
        return blocks.MLP(at, self.width, inner, activation, up="up_proj", down="down_proj", bias=bias)

    def experts(self, at: Scope) -> nn.Module:
        config, width, latent = self.config, self.width, None
        if config.get("moe_latent_size") is not None:
            width, bias = config.size("moe_latent_size"), config.flag("mlp_bias")
            into = blocks.Linear(at / "fc1_latent_proj", self.width, width, bias)
            latent = into, blocks.Linear(at / "fc2_latent_proj", width, self.width, bias)
        inner, activation = config.size("moe_intermediate_size"), config.text("mlp_hidden_act")
        count, keys = config.size("n_routed_experts"), ("up_proj", "down_proj")
        weights = blocks.ExpertWeights(
            at / "experts", width, inner, activation, count=count, keys=keys, gated=False
        )
        shared = self.mlp(at / "shared_experts", "moe_shared_expert_intermediate_size")
        return blocks.ComposedExperts(
            at, blocks.grouped_router(at / "gate", config), weights, shared, latent=latent
        )

    def norm(self, at: Scope) -> nn.Module:
        return blocks.RMSNorm(at, self.width, self.config.number("layer_norm_epsilon"))

    def layer(self, at: Scope, index: int) -> nn.Module:
        mixers: dict[str, Any] = {"linear_attention": self.mamba, "full_attention": self.attention}
        build = (mixers | {"mlp": self.mlp, "moe": self.experts})[self.config.get("layers_block_type")[index]]
        return blocks.Residual(at, build(at / "mixer"), before=self.norm(at / "norm"))

    def final(self, at: Scope) -> nn.Module:
        return self.norm(at / "backbone.norm_f")

    def draft_layers(self) -> blocks.DraftLayers | None:
        kinds, draft_kinds = self.config.get("layers_block_type"), self.config.get("mtp_layers_block_type")
        if not draft_kinds or not set(draft_kinds) <= set(kinds):
            return None
        layers = {f"mtp.layers.{index}": kinds.index(kind) for index, kind in enumerate(draft_kinds)}
        return blocks.DraftLayers(
            layers, self.norm, f"mtp.layers.{len(draft_kinds) - 1}.final_layernorm", "mtp.layers.0"
        )

    def unused(self, task: str) -> list[str]:
        """The draft layers."""
        return [r"^mtp\."]

    @classmethod
    def complete(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        completed = super().complete(fields)
        return completed | {"num_hidden_layers": len(completed["layers_block_type"])}

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        sizes = super().small(fields)
        heads, depth = (Config(sizes).size(name) for name in ("num_attention_heads", "num_hidden_layers"))
        shape = {"num_key_value_heads": heads, "head_dim": 16, "n_groups": 1, "ssm_state_size": 16}
        shape |= {"mamba_num_heads": 2 * heads, "mamba_head_dim": 16}
        shape |= {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 128}
        tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
        return {"hybrid_override_pattern": ("ME*-" * depth)[:depth], **shape, **tokens, **sizes}
