"""Differentiable operations that keep little for their backward pass: Triton on GPUs, torch elsewhere."""

from zoo.kernels.fused.functions import GATES, gated, layer_norm, packed_attention, rms_norm, rotate
from zoo.kernels.fused.kernels import FusedKernels
from zoo.kernels.fused.losses import cross_entropy, linear_cross_entropy, linear_logprobs

__all__ = [
    "GATES",
    "FusedKernels",
    "cross_entropy",
    "gated",
    "layer_norm",
    "linear_cross_entropy",
    "linear_logprobs",
    "packed_attention",
    "rms_norm",
    "rotate",
]
