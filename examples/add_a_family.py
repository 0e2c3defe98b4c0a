"""Add StarCoder2 from a file of your own, and generate with it at any layout.

python examples/add_a_family.py bigcode/starcoder2-3b --tp 2
"""

import argparse

from torch import nn

import zoo
from zoo.blocks import MLP, Attention, Layer, LayerNorm, Residual, Rotary, Scope


@zoo.register("Starcoder2ForCausalLM", model_type="starcoder2")
class Starcoder2(zoo.Family):
    def __init__(self, config: zoo.Config) -> None:
        super().__init__(config)
        self.rotary = Rotary(config, self.heads.size)

    def norm(self, at: Scope) -> nn.Module:
        return LayerNorm(at, self.width, self.config.number("norm_epsilon"))

    def layer(self, at: Scope, index: int) -> nn.Module:
        config = self.config
        bias, window = config.flag("use_bias"), config.get("sliding_window")
        attention = Attention(
            at / "self_attn",
            self.width,
            self.heads,
            bias=bias,
            rotary=self.rotary,
            window=window,
            causal=self.causal,
        )
        inner, activation = config.size("intermediate_size"), config.text("hidden_act")
        mlp = MLP(at / "mlp", self.width, inner, activation, up="c_fc", down="c_proj", bias=bias)
        return Layer(
            attention=Residual(at, attention, before=self.norm(at / "input_layernorm")),
            mlp=Residual(at, mlp, before=self.norm(at / "post_attention_layernorm")),
        )

    def final(self, at: Scope) -> nn.Module:
        return self.norm(at / "model.norm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--prompt", default="def fibonacci(n):")
    args = parser.parse_args()
    with zoo.load(args.model, args.tp) as model:
        (output,) = model.generate(args.prompt, max_tokens=16, temperature=0)
    print(args.prompt + output.text)
    print(output.token_ids)
