"""FP8 weights with a scale for the tensor, for each row, or for each block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.quantized.block_layer import BlockLayer
from loaders.quantized.format import Format
from loaders.quantized.fp4 import Fp4Layer, Mxfp4Layer
from loaders.quantized.layer import E8M0, Scheme
from loaders.quantized.patterns import Modules
from loaders.quantized.settings import Settings
from loaders.quantized.weight import Code

_NAN = 0x7F  # in e4m3, without the sign bit


class Fp8Layer(BlockLayer):
    def check(self) -> None:
        self.code = Code(8, fp8=True)
        self.expect("weight", [torch.float8_e4m3fn], (self.outputs, self.inputs))
        # Despite its name, weight_scale_inv multiplies the codes as the other two do.
        scale_part = self.stored_spelling("weight_scale", "weight_scale_inv", "scale")
        self.expect_scales(scale_part, *E8M0)

    def codes(self, rows: range, columns: range) -> Tensor:
        codes = self.read_part("weight", rows, columns).view(torch.uint8)
        if (codes & _NAN).max() == _NAN:  # the kernels would read a NaN as a number
            raise CheckpointError(f"{self.tensor_name('weight')} holds NaN")
        return codes

    def zeros(self, rows: range) -> int:
        return 0


class Fp8(Format):
    marker_parts = ("weight_scale", "weight_scale_inv", "scale")
    other_parts = ("weight", "input_scale", "activation_scale")
    stack_suffixes = {"weight_scale_inv": "_scale_inv", "weight": "", "activation_scale": "_activation_scale"}

    def __init__(self, config: Settings) -> None:
        config.choice("fmt", of=["e4m3", "float8_e4m3fn"], default="e4m3")
        if config.get("store_dtype") != "fp8":  # vLLM reads it as the experts' format
            config.refuse("store_dtype")
        if config.get("weight_scale_semantics") != "multiplier":  # GPTQModel would divide by the scales
            config.refuse("weight_scale_semantics")
        self.expert_scheme: Scheme | None = None  # if the experts are not in FP8
        if config.choice("expert_dtype", of=["fp8", "fp4"], default="fp8") == "fp4":
            kind = Mxfp4Layer if config.get("scale_fmt") == "ue8m0" else Fp4Layer
            self.expert_scheme = Scheme(kind, bits=4, columns=32)
        config.harmless("scale_fmt", "dequantize", "modules_to_convert")
        activations = config.choice("activation_scheme", of=["dynamic", "static"], default="dynamic")
        self.activations = f"activation_scheme: {activations}"
        if config.get("weight_block_size"):
            rows, columns = config.block_size("weight_block_size")
            self.default_scheme = Scheme(Fp8Layer, bits=8, columns=columns, rows=rows)
        else:
            self.default_scheme = Scheme(Fp8Layer, bits=8)
        self.skipped = Modules(config.names("ignored_layers") + config.names("modules_to_not_convert"))

    def scheme_for_names(self, names: Sequence[str]) -> Scheme:
        if self.expert_scheme and ".experts." in names[0]:
            return self.expert_scheme
        return self.default_scheme


def check_cache_scheme(config: Settings) -> None:
    """Refuse KV scales that were made for a cache in anything but FP8, which is all that zoo can use."""
    if config.get("kv_cache_scheme") in (None, {}, "FP8"):
        return
    scheme = config.section("kv_cache_scheme")
    scheme.choice("type", of=["float"])
    scheme.choice("num_bits", of=[8], default=8)
    scheme.harmless(*scheme.fields)  # the scales' shapes say the rest
