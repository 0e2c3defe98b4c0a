"""Quantised checkpoints. Each format is read into one form, `Quantized`, a slice at a time."""

from loaders.quantized.formats import format_of, unpacked
from loaders.quantized.local import is_quantized, local_weight
from loaders.quantized.weight import Code, LocalWeight, Quantized

__all__ = ["Code", "LocalWeight", "Quantized", "format_of", "is_quantized", "local_weight", "unpacked"]
