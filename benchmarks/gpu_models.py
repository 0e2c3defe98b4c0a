"""The shapes that the GPU benchmark runs, and their random weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor

_GROUP = 128  # weights that share a scale


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int  # of each expert, if there are any
    vocabulary: int
    experts: int = 0
    chosen: int = 1

    @property
    def config(self) -> dict[str, Any]:
        fields = {
            "model_type": "qwen3_moe" if self.experts else "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 8192,
        }
        mixture = {"num_experts": self.experts, "num_experts_per_tok": self.chosen, "norm_topk_prob": True}
        return fields | (
            mixture | {"moe_intermediate_size": self.mlp} if self.experts else {"intermediate_size": self.mlp}
        )

    @property
    def products(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of a layer's matrices, with one expert."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        outputs = {"self_attn.q": queries, "self_attn.k": keys, "self_attn.v": keys, "mlp.gate": self.mlp}
        shapes = {name: (size, self.width) for name, size in (outputs | {"mlp.up": self.mlp}).items()}
        return shapes | {"self_attn.o": (self.width, queries), "mlp.down": (self.width, self.mlp)}

    @property
    def weights_for_a_token(self) -> int:
        """Those that it is multiplied by."""
        sizes = (a * b * (self.chosen if "mlp" in name else 1) for name, (a, b) in self.products.items())
        return self.layers * (sum(sizes) + self.experts * self.width) + self.vocabulary * self.width

    def tiny(self) -> "Shape":
        sizes = {"width": _GROUP, "heads": 4, "kv_heads": 2, "head_size": 32, "mlp": _GROUP, "vocabulary": 64}
        return replace(
            self,
            name=f"A toy like {self.name}",
            layers=1,
            experts=min(self.experts, 3),
            chosen=min(self.chosen, 2),
            **sizes,
        )


LLAMA_3_8B = Shape("Llama-3-8B", 32, 4096, 32, 8, 128, 14336, 128256)
QWEN3_30B_A3B = Shape("Qwen3-30B-A3B", 48, 2048, 32, 4, 128, 768, 151936, experts=128, chosen=8)


@contextmanager
def drawn_on_the_gpu() -> Iterator[None]:
    """For a model with no checkpoint. A CPU or a disk would take minutes over 30 billion weights."""
    from loaders.tensors.random_source import RandomSource

    def read(source: RandomSource, name: str, index: Any = ()) -> Tensor:
        shape = source.tensors[name].shape
        part = torch.empty(
            torch.empty(shape, device="meta")[index].shape, dtype=torch.bfloat16, device="cuda"
        )
        return part.normal_(0, 0.02) if len(shape) > 1 else part.fill_(1)

    with patch.object(RandomSource, "read", read):
        yield


def write_4_bit(shape: Shape, folder: Path) -> None:
    """A dense model in GPTQ's format, whose embedding and head stay in bfloat16."""
    ends = ("model.embed_tokens.weight", "lm_head.weight")
    norms = ["model.norm"]
    with torch.device("cuda"):
        tensors = {
            name: torch.randn(shape.vocabulary, shape.width).mul_(0.02).bfloat16().cpu() for name in ends
        }
        for layer in (f"model.layers.{index}" for index in range(shape.layers)):
            norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
            for name, (outputs, inputs) in shape.products.items():
                parts = {
                    "qweight": torch.randint(-(2**31), 2**31, (inputs // 8, outputs), dtype=torch.int32),
                    "qzeros": torch.full((inputs // _GROUP, outputs // 8), 0x77777777, dtype=torch.int32),
                    "scales": torch.full((inputs // _GROUP, outputs), 0.004, dtype=torch.float16),
                    "g_idx": torch.arange(inputs, dtype=torch.int32) // _GROUP,
                }
                tensors |= {f"{layer}.{name}_proj.{part}": values.cpu() for part, values in parts.items()}
    tensors |= {f"{name}.weight": torch.ones(shape.width, dtype=torch.bfloat16) for name in norms}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "desc_act": False, "sym": True}
    (folder / "config.json").write_text(json.dumps(shape.config | {"quantization_config": scheme}))
