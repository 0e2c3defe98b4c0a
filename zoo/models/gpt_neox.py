"""GPT-NeoX and Pythia: qkv fused by head, partial rotary, and attention and MLP side by side or in turn."""

from typing import Any

from torch import nn

from loaders.names import Naming
from zoo.blocks import MLP, AttentionKeys, Layer, LayerNorm, Normed, Residual, Scope, SideBySide
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("GPTNeoXForCausalLM", model_type="gpt_neox")
class GPTNeoX(Llama):
    trains_padding = True
    harmless = ("is_decoder",)
    naming = Naming(
        prefix="gpt_neox",
        renames={r"^lm_head\.": "embed_out."},  # its name in a state dict of transformers
        ignored=(r"rotary_emb\.inv_freq$", r"\.attention\.(masked_)?bias$"),
    )
    table_key = "gpt_neox.embed_in"
    layers_key = "gpt_neox.layers"
    head_key = "embed_out"
    block_keys = ("attention", "mlp")

    def norm(self, at: Scope) -> nn.Module:
        return LayerNorm(at, self.width, self.config.number("layer_norm_eps"))

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        keys = AttentionKeys(qkv="query_key_value", out="dense", grouped=True)
        return super().attention(at, index, keys=keys, **parts)

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        inner = self.config.size("intermediate_size")
        return MLP(at, self.width, inner, self.activation, up="dense_h_to_4h", down="dense_4h_to_h")

    def layer(self, at: Scope, index: int) -> nn.Module:
        if not self.config.flag("use_parallel_residual"):
            return super().layer(at, index)
        pairs = zip(self.norm_keys, self.blocks(at, index), strict=True)
        both = SideBySide(at, *(Normed(at, self.norm(at / key), block) for key, block in pairs))
        return Layer(both=Residual(at, both))

    def final(self, at: Scope) -> nn.Module:
        return self.norm(at / "gpt_neox.final_layer_norm")

    def unused(self, task: str) -> list[str]:
        return [] if task == "generate" else [r"^lm_head\.weight$"]
