"""The public parts that families are composed of."""

from zoo.blocks.attention import Attention, AttentionKeys
from zoo.blocks.embedding import Embedding
from zoo.blocks.heads import LanguageHead, ValueHead
from zoo.blocks.layer import Layer, Residual, SideBySide, Steps
from zoo.blocks.mlp import MLP, GatedMLP
from zoo.blocks.norms import LayerNorm, RMSNorm
from zoo.blocks.rotary import Rotary
from zoo.blocks.scope import Scope

__all__ = [
    "MLP",
    "Attention",
    "AttentionKeys",
    "Embedding",
    "GatedMLP",
    "LanguageHead",
    "Layer",
    "LayerNorm",
    "RMSNorm",
    "Residual",
    "Rotary",
    "Scope",
    "SideBySide",
    "Steps",
    "ValueHead",
]
