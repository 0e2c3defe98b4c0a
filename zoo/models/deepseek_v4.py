"""DeepSeek V4: several residual streams, a short window beside pooled keys, and experts, some by table."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from loaders.names import Naming
from parallel.layers import VocabularyTable
from zoo import blocks
from zoo.blocks import Scope
from zoo.blocks.latent.deepseek_v4 import RENAMES, V4Attentions
from zoo.core.config import Config
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("DeepseekV4ForCausalLM", model_type="deepseek_v4")
class DeepseekV4(Llama):
    harmless = ("num_nextn_predict_layers", "qk_rope_head_dim", "compress_rope_theta")  # see rope_parameters
    naming, head_key = Naming(renames=RENAMES), "head"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.refuse("attention_bias")
        fixed = {"num_key_value_heads": 1, "n_shared_experts": 1, "norm_topk_prob": True, "is_causal": True}
        for name, value in (fixed | {"topk_method": "noaux_tc"}).items():
            config.require(name, value)
        self.attentions = V4Attentions(config)
        self.heads = self.attentions.heads
        self.routers = config.kinds("mlp_layer_types", self.depth, ("hash_moe", "moe"))
        self.takes_embeds = "hash_moe" not in self.routers
        norm_eps, eps = map(config.number, ("rms_norm_eps", "hc_eps"))
        count, iterations = map(config.size, ("hc_mult", "hc_sinkhorn_iters"))
        self.streams = blocks.Streams(count, self.width, norm_eps, eps, iterations)

    @property
    def hidden_width(self) -> int:
        return self.streams.count * self.width

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        return blocks.IntoStreams(self.streams, super().embedding(at, table))

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        config, width, hashed = self.config, self.width, self.routers[index] == "hash_moe"
        inner, count = config.size("moe_intermediate_size"), config.size("n_routed_experts")
        router: Any = blocks.Router(
            at / "gate",
            width,
            count=count,
            chosen=config.size("num_experts_per_tok"),
            score=config.text("scoring_func"),
            scale=config.number("routed_scaling_factor"),
            correction=None if hashed else at / "gate.bias",
        )
        if hashed:
            router = blocks.HashRouter(at / "gate.tid2eid", self.vocabulary, router)
        gate, bias = blocks.Gate(self.activation, config.number("swiglu_limit")), config.flag("mlp_bias")
        weights = blocks.ExpertWeights(
            at / "experts", width, inner, gate, count=count, keys=("w1", "w3", "w2")
        )
        shared = blocks.GatedMLP(
            at / "shared_experts", width, inner, gate, gate_up=("w1", "w3"), down="w2", bias=bias
        )
        return blocks.ComposedExperts(at, router, weights, shared)

    def layer(self, at: Scope, index: int) -> nn.Module:
        def connected(name: str, block: nn.Module) -> nn.Module:
            norm = self.norm(at / f"{name}_norm")
            return blocks.HyperConnection(at, f"hc_{name}", self.streams, block, before=norm)

        attention, mlp = self.attentions(at / "attn", index), self.mlp(at / "ffn", index)
        return blocks.Layer(attention=connected("attn", attention), mlp=connected("ffn", mlp))

    def final(self, at: Scope) -> nn.Module:
        return blocks.Steps(blocks.OutOfStreams(at / "model.hc_head", "hc", self.streams), super().final(at))

    def unused(self, task: str) -> list[str]:
        """The draft layers, and the head under its name in transformers' memory."""
        return [r"(^|\.)mtp\.", *([] if task == "generate" else [r"^lm_head\."])]

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        sizes = {
            "num_key_value_heads": 1,
            "head_dim": 32,
            "q_lora_rank": 48,
            "o_groups": 1,
            "o_lora_rank": 32,
        }
        sizes |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        sizes |= {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 16}
        small = super().small(sizes | dict(fields))
        return {name: value for name, value in small.items() if name != "intermediate_size" or name in fields}
