"""GPT-2: learned positions, a fused qkv, and matrices stored as `[in, out]`."""

from torch import nn

from loaders.names import Naming
from parallel.layers import Table, VocabularyTable
from zoo.blocks import MLP, Attention, AttentionKeys, Embedding, Layer, LayerNorm, Residual, Scope
from zoo.definition.family import Family
from zoo.models.registry import register


@register("GPT2LMHeadModel", model_type="gpt2")
class GPT2(Family):
    trains_padding = True
    naming = Naming(prefix="transformer", ignored=(r"\.attn\.(masked_)?bias$",))
    table_key = "transformer.wte"
    layers_key = "transformer.h"

    def norm(self, at: Scope) -> nn.Module:
        return LayerNorm(at, self.width, self.config.number("layer_norm_epsilon"))

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        return Embedding(at, table, positions=Table(at / "transformer.wpe", self.max_length, self.width))

    def layer(self, at: Scope, index: int) -> nn.Module:
        config, at = self.config, at.stored_transposed()
        config.refuse("add_cross_attention")
        scale = self.heads.size**-0.5 if config.flag("scale_attn_weights") else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        keys = AttentionKeys(qkv="c_attn", out="c_proj")
        attention = Attention(
            at / "attn", self.width, self.heads, keys=keys, bias=True, scale=scale, causal=self.causal
        )
        inner, activation = config.size("n_inner", 4 * self.width), config.text("activation_function")
        mlp = MLP(at / "mlp", self.width, inner, activation, up="c_fc", down="c_proj")
        return Layer(
            attention=Residual(at, attention, before=self.norm(at / "ln_1")),
            mlp=Residual(at, mlp, before=self.norm(at / "ln_2")),
        )

    def final(self, at: Scope) -> nn.Module:
        return self.norm(at / "transformer.ln_f")
