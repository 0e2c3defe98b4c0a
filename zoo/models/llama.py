"""Llama 1 to 3: rotary positions, RMS norms, a gated MLP and grouped KV heads.

Its methods are the seams at which its many relatives differ.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from torch import nn

from zoo.blocks import Attention, GatedMLP, Layer, Residual, RMSNorm, Rotary, Scope
from zoo.blocks.positions.frequencies import extended_length
from zoo.core.config import Config
from zoo.definition.family import Family
from zoo.models.registry import register


@register("LlamaForCausalLM", "LLaMAForCausalLM", model_type="llama")
class Llama(Family):
    windowed: ClassVar[bool] = False  # whether it reads `sliding_window` and `layer_types`
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")  # those that it builds
    block_keys: ClassVar[tuple[str, str]] = ("self_attn", "mlp")
    norm_keys: ClassVar[tuple[str, str]] = ("input_layernorm", "post_attention_layernorm")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.length_limit = 2**27  # no table of positions runs out
        self.max_length = min(extended_length(config), self.length_limit)

    @cached_property
    def rotary(self) -> Rotary | None:
        return Rotary(self.config, self.heads.size)

    @property
    def activation(self) -> str:
        return self.config.text("hidden_act")

    def layer_type(self, index: int) -> str:
        if (kinds := self.config.get("layer_types")) is None:
            return "full_attention" if self.config.get("sliding_window") is None else "sliding_attention"
        if not isinstance(kinds, list) or len(kinds) != self.depth:
            raise ValueError(f"the config's layer_types is {kinds!r:.80}, but must list {self.depth} layers")
        if kinds[index] not in self.layer_types:
            raise ValueError(f"the config's layer_types holds {kinds[index]!r}, which is not supported")
        return kinds[index]

    def window(self, index: int) -> int | None:
        if not self.windowed or self.layer_type(index) == "full_attention":
            return None
        # A causal window counts the query itself, and a two-sided one does not.
        return self.config.size("sliding_window") + (not self.causal)

    def norm(self, at: Scope) -> nn.Module:
        return RMSNorm(at, self.width, self.config.number("rms_norm_eps"))

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        if "rotary" not in parts:
            parts["rotary"] = self.rotary
        if "bias" not in parts:
            parts["bias"] = self.config.flag("attention_bias")
        parts = {"causal": self.causal, "window": self.window(index), **parts}
        return Attention(at, self.width, self.heads, **parts)

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        inner, bias = self.config.size("intermediate_size"), self.config.flag("mlp_bias")
        return GatedMLP(at, self.width, inner, self.activation, bias=bias, **parts)

    def blocks(self, at: Scope, index: int) -> tuple[nn.Module, nn.Module]:
        """A layer's attention and MLP, without their norms."""
        return self.attention(at / self.block_keys[0], index), self.mlp(at / self.block_keys[1], index)

    def layer(self, at: Scope, index: int) -> nn.Module:
        attention, mlp = self.blocks(at, index)
        return Layer(
            attention=self.residual(at, attention, before=self.norm_keys[0]),
            mlp=self.residual(at, mlp, before=self.norm_keys[1]),
        )

    def residual(self, at: Scope, block: nn.Module, **norm_keys: str) -> Residual:
        """`block` with the norms that are stored under the keys given as `before` and `after`."""
        norms: dict[str, Any] = {place: self.norm(at / key) for place, key in norm_keys.items()}
        return Residual(at, block, **norms)

    def final(self, at: Scope) -> nn.Module:
        return self.norm(at / "model.norm")

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        sizes = Config(super().small(fields))
        heads = sizes.size("num_attention_heads")
        shape = {"num_key_value_heads": heads, "head_dim": sizes.size("hidden_size") // heads}
        # The usual special tokens may lie outside a small vocabulary.
        return shape | dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]) | sizes.fields
