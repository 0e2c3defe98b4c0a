"""Quantised checkpoints. Each format is read into one form, `Quantized`, a slice at a time."""

from loaders.quantized.rank_slices import is_quantized, local_weight
from loaders.quantized.registry import describes_weights, format_of, has_quantized_names, unread_settings
from loaders.quantized.unpacking import unpacked
from loaders.quantized.weight import Code, LocalWeight, Quantized

__all__ = [
    "Code",
    "LocalWeight",
    "Quantized",
    "describes_weights",
    "format_of",
    "has_quantized_names",
    "is_quantized",
    "local_weight",
    "unpacked",
    "unread_settings",
]
