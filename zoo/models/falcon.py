"""Falcon 7B to 180B, Falcon 2 and Falcon-RW: one, some or all KV heads, with rotary or ALiBi."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from loaders.names import Naming
from parallel.partition import Heads
from zoo.blocks import MLP, AttentionKeys, Layer, LayerNorm, Normed, Residual, Scope, SideBySide, alibi_slopes
from zoo.core.config import Config
from zoo.models.llama import Llama
from zoo.models.registry import register

# The first releases, whose class is RWForCausalLM, spell these otherwise.
_OLDER_NAMES = {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads", "n_head_kv": "num_kv_heads"}
_EXACT_POSITIONS = 257  # in bfloat16


@register("FalconForCausalLM", "RWForCausalLM", model_type="falcon")
class Falcon(Llama):
    naming = Naming(prefix="transformer")
    table_key = "transformer.word_embeddings"
    layers_key = "transformer.h"
    block_keys = ("self_attention", "mlp")
    trains_padding = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.refuse("apply_residual_connection_post_layernorm")
        newer, multi_query = config.flag("new_decoder_architecture"), config.flag("multi_query")
        kv, self.parallel = config.size("num_kv_heads"), config.flag("parallel_attn")
        self.heads = Heads(self.heads.query, kv if newer or not multi_query else 1, self.heads.size)
        self.norms = config.size("num_ln_in_parallel_attn", 2 if newer else 1)
        if (newer and not self.parallel) or (self.parallel and self.norms > (2 if newer else 1)):
            raise ValueError(
                f"no Falcon has new_decoder_architecture={newer}, parallel_attn={self.parallel} "
                f"and num_ln_in_parallel_attn={self.norms}"
            )
        self.slopes = None
        if config.flag("alibi"):  # it was trained with slopes in bfloat16
            self.slopes = torch.tensor(alibi_slopes(self.heads.query), device="cpu").bfloat16().tolist()

    def norm(self, at: Scope) -> nn.Module:
        return LayerNorm(at, self.width, self.config.number("layer_norm_epsilon"))

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        if self.slopes:  # they are scaled with the scores
            parts |= {"rotary": None, "slopes": tuple(slope * self.heads.size**-0.5 for slope in self.slopes)}
        keys = AttentionKeys(qkv="query_key_value", out="dense", grouped=True)
        return super().attention(at, index, keys=keys, bias=self.config.flag("bias"), **parts)

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        config = self.config
        inner = config.size("ffn_hidden_size")
        activation = config.text("activation")
        bias = config.flag("bias")
        return MLP(at, self.width, inner, activation, up="dense_h_to_4h", down="dense_4h_to_h", bias=bias)

    def layer(self, at: Scope, index: int) -> nn.Module:
        if not self.parallel:
            return super().layer(at, index)
        blocks = self.blocks(at, index)
        if self.norms == 1:
            return Layer(both=self.residual(at, SideBySide(at, *blocks), before="input_layernorm"))
        pairs = zip(("ln_attn", "ln_mlp"), blocks, strict=True)
        both = SideBySide(at, *(Normed(at, self.norm(at / key), block) for key, block in pairs))
        return Layer(both=Residual(at, both))

    def final(self, at: Scope) -> nn.Module:
        return self.norm(at / "transformer.ln_f")

    def differences(self) -> list[str]:
        # Only up to 8 heads are all slopes powers of two, whose products with small positions are exact.
        if self.slopes and (self.heads.query > 8 or self.max_length > _EXACT_POSITIONS):
            return ["transformers rounds Falcon's ALiBi biases to bfloat16, and zoo keeps them in float32"]
        return []

    @classmethod
    def complete(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        implied = {"new_decoder_architecture": True} if fields.get("n_head_kv") else {}
        return super().complete(implied | {_OLDER_NAMES.get(name, name): fields[name] for name in fields})

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        derived = {"head_dim", "num_key_value_heads", "intermediate_size"} - fields.keys()
        return {name: value for name, value in super().small(fields).items() if name not in derived}
