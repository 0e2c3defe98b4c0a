"""Llama with a scaled embedding, a tied head, GELU, and norms that multiply by one plus their weight."""

import torch
from torch import nn

from parallel.layers import VocabularyTable
from zoo.blocks import Embedding, RMSNorm, Scope
from zoo.core.config import Config
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("GemmaForCausalLM", model_type="gemma")
class Gemma(Llama):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.causal = self.causal and not self.is_bidirectional

    @property
    def is_bidirectional(self) -> bool:
        return self.config.flag("use_bidirectional_attention")

    @property
    def activation(self) -> str:
        # The first checkpoints say "gelu", but were trained with its tanh form.
        return "gelu_pytorch_tanh" if super().activation == "gelu" else super().activation

    def norm(self, at: Scope) -> nn.Module:
        return RMSNorm(at, self.width, self.config.number("rms_norm_eps"), offset=1.0)

    def embedding(self, at: Scope, table: VocabularyTable) -> nn.Module:
        rounded = torch.tensor(self.width**0.5, dtype=at.dtype, device="cpu").item()
        return Embedding(at, table, scale=rounded)
