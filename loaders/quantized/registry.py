"""Chooses the format that a quantization_config describes."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from loaders.quantized.awq import Awq
from loaders.quantized.bnb import BitsAndBytes
from loaders.quantized.compressed import CompressedTensors
from loaders.quantized.format import Format
from loaders.quantized.fp4 import Mxfp4
from loaders.quantized.fp8 import Fp8
from loaders.quantized.gptq import Gptq
from loaders.quantized.modelopt import ModelOpt
from loaders.quantized.settings import Settings

_FORMATS: dict[str, type[Format]] = {
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "modelopt": ModelOpt,
    "compressed-tensors": CompressedTensors,
    "bitsandbytes": BitsAndBytes,
}
_METHOD_KEYS = ("quant_method", "method")  # the second is GPTQModel's
# Older tools name no method. The first of these keys that their config has tells which it is.
_METHOD_BY_KEY = {
    "load_in_8bit": "bitsandbytes",
    "load_in_4bit": "bitsandbytes",
    "zero_point": "awq",
    "w_bit": "awq",
    "bits": "gptq",
    "quantization": "modelopt",
    "quant_algo": "modelopt",
}
_ONNX_KEYS = ("per_channel", "reduce_range", "per_model_config")
# The endings of the names by which the formats mark a quantised layer or stack.
_MARKER = re.compile(r"(\.qweight|\.weight_scale|\.SCB|\.quant_state\.\w+|_scale_inv|_blocks)$")


def format_of(quantization_config: Any) -> Format:
    return _read_format(Settings(quantization_config))


def unread_settings(quantization_config: Any) -> list[str]:
    """The dotted names of the config's fields that its format does not have."""
    config = Settings(quantization_config)
    _read_format(config)
    return config.unread()


def describes_weights(fields: Mapping[str, Any]) -> bool:
    """Whether a file's fields are a quantization_config. Exports to ONNX use one of the same file names."""
    if "quant_method" not in fields and any(key in fields for key in _ONNX_KEYS):
        return False
    return any(key in fields for key in (*_METHOD_KEYS, *_METHOD_BY_KEY))


def has_quantized_names(names: Collection[str]) -> bool:
    """Whether the names of a checkpoint's tensors show a quantised layer of any format."""
    # Some models have plain weights called `scale`. A quantised layer's `scale` lies beside its `weight`.
    layers_with_scale = [name.removesuffix(".scale") for name in names if name.endswith(".scale")]
    return any(map(_MARKER.search, names)) or any(f"{layer}.weight" in names for layer in layers_with_scale)


def _read_format(config: Settings) -> Format:
    implied_method = next((method for key, method in _METHOD_BY_KEY.items() if key in config.fields), None)
    method = config.choice(*_METHOD_KEYS, of=list(_FORMATS), default=implied_method)
    return _FORMATS[method](config)
