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


class Fp8Layer(BlockLayer):
    def check(self) -> None:
        self.code = Code(8, fp8=True)
        self.expect("weight", [torch.float8_e4m3fn], (self.outputs, self.inputs))
        # Despite its name, weight_scale_inv is multiplied by too.
        self.expect_scales(self.first_stored("weight_scale", "weight_scale_inv", "scale"), *E8M0)

    def codes(self, rows: range, columns: range) -> Tensor:
        codes = self.part("weight", rows, columns).view(torch.uint8)
        if (codes & 0x7F).max() == 0x7F:  # the kernels would read it as a number
            raise CheckpointError(f"{self.tensor_name('weight')} holds NaN")
        return codes

    def zeros(self, rows: range) -> int:
        return 0


class Fp8(Format):
    marks = ("weight_scale", "weight_scale_inv", "scale")
    parts = ("weight", "input_scale", "activation_scale")
    stack_parts = {"weight_scale_inv": "_scale_inv", "weight": "", "activation_scale": "_activation_scale"}

    def __init__(self, config: Settings) -> None:
        config.choice("fmt", of=["e4m3", "float8_e4m3fn"], default="e4m3")
        if config.get("store_dtype") != "fp8":  # vLLM reads it as the experts' format
            config.refuse("store_dtype")
        if config.get("weight_scale_semantics") != "multiplier":  # GPTQModel would divide by the scales
            config.refuse("weight_scale_semantics")
        self.experts: Scheme | None = None
        if config.choice("expert_dtype", of=["fp8", "fp4"], default="fp8") == "fp4":
            self.experts = Scheme(Mxfp4Layer if config.get("scale_fmt") == "ue8m0" else Fp4Layer, 4, 32)
        config.harmless("scale_fmt", "dequantize", "modules_to_convert")
        activations = config.choice("activation_scheme", of=["dynamic", "static"], default="dynamic")
        self.activations = f"activation_scheme: {activations}"
        rows, columns = config.block("weight_block_size") if config.get("weight_block_size") else (1, None)
        self.usual = Scheme(Fp8Layer, 8, columns, rows)
        self.skipped = Modules(config.names("ignored_layers") + config.names("modules_to_not_convert"))

    def scheme_under(self, names: Sequence[str]) -> Scheme:
        return self.experts if self.experts and ".experts." in names[0] else self.usual


def check_cache_scheme(config: Settings) -> None:
    """Only an FP8 cache can use a checkpoint's KV scales."""
    if config.get("kv_cache_scheme") in (None, {}, "FP8"):
        return
    scheme = config.section("kv_cache_scheme")
    scheme.choice("type", of=["float"])
    scheme.choice("num_bits", of=[8], default=8)
    scheme.harmless(*scheme.fields)  # the scales' shapes say the rest
