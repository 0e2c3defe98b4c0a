"""FP8 weights with a scale for the tensor, for each row, or for each block, and ModelOpt's formats."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.quantized.config import Format, Settings
from loaders.quantized.fp4 import Fp4Layer, Mxfp4Layer, Nvfp4Layer
from loaders.quantized.layer import E8M0, FLOATS, QuantizedLayer, Scheme
from loaders.quantized.patterns import Modules, Patterns, spellings
from loaders.quantized.weight import Code, ceil_div


class BlockLayer(QuantizedLayer):
    """A layer whose scales form a grid over the weight."""

    def expect_scales(self, part: str, *dtypes: torch.dtype) -> None:
        stored = self.stored(part)
        single = stored is not None and torch.Size(stored.shape).numel() == 1
        # Only the scales tell the tensor's one from one for each row.
        self.block_rows = self.outputs if single and not self.scheme.columns else self.scheme.rows
        band = self.outputs // self.bands
        if self.bands > 1 and stored and stored.shape[:1] == (self.bands,):
            self.block_rows = band if band <= self.scheme.rows or not self.scheme.columns else self.block_rows
        afresh = (self.bands * ceil_div(band, self.block_rows),)
        if self.bands > 1 and band % self.block_rows and stored and stored.shape[:1] == afresh:
            # Blocks are read as running on from gate to up, but these scales fit ones that start afresh.
            raise CheckpointError(
                f"{self.name} stacks layers of {band} outputs, but its blocks have {self.block_rows}"
            )
        self.grid, self.scale_part = (ceil_div(self.outputs, self.block_rows), self.group_count), part
        self.expect_grid(part, *FLOATS, *dtypes)

    def expect_grid(self, part: str, *dtypes: torch.dtype) -> None:
        flat = [self.grid[:1]] if self.group_count == 1 else []
        spaced = (self.grid[0], 1, self.grid[1], 1)  # ModelOpt's, for blocks
        self.expect(part, dtypes, self.grid, spaced, *flat, *([()] if self.grid == (1, 1) else []))

    def grid_rows(self, part: str, rows: range) -> Tensor:
        grid = self.part(part).reshape(self.grid)
        grid = self.numbers(part, grid) if part == self.scale_part else grid
        return grid[torch.arange(rows.start, rows.stop) // self.block_rows]

    def scales(self, rows: range) -> Tensor:
        return self.grid_rows(self.scale_part, rows)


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


class ModelOpt(Format):
    """NVIDIA's Model Optimizer. `hf_quant_config.json` holds the same settings in a section."""

    marks, parts = ("weight_scale", "weight_scale_inv"), (*Fp8.parts, "weight_scale_2")

    def __init__(self, config: Settings) -> None:
        config.harmless("producer", "quant_library")
        own = config.section("quantization") if config.get("quantization") else config
        own.harmless("config_groups", "group_size")  # they spell out quant_algo
        algorithm = own.choice(
            "quant_algo", of=["fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "w4a16_nvfp4"]
        )
        own.choice("kv_cache_quant_algo", of=[None, "fp8"])
        check_cache_scheme(own)
        if algorithm.endswith("nvfp4"):
            self.usual = Scheme(Nvfp4Layer, 4, own.choice("group_size", of=[16], default=16))
        else:
            self.usual = Scheme(Fp8Layer, 8, 128, 128) if algorithm == "fp8_pb_wo" else Scheme(Fp8Layer, 8)
        if algorithm not in ("fp8_pb_wo", "w4a16_nvfp4"):
            self.activations = f"quant_algo: {algorithm.upper()}"
        excluded = own.names("ignore", "exclude_modules")
        self.skipped = Modules(excluded)
        self.excluded = Patterns.of_globs(excluded)

    def covers(self, layer: str) -> bool:
        return super().covers(layer) and self.excluded.first_match(spellings(layer)) is None


def check_cache_scheme(config: Settings) -> None:
    """Only an FP8 cache can use a checkpoint's KV scales."""
    if config.get("kv_cache_scheme") in (None, {}, "FP8"):
        return
    scheme = config.section("kv_cache_scheme")
    scheme.choice("type", of=["float"])
    scheme.choice("num_bits", of=[8], default=8)
    scheme.harmless(*scheme.fields)  # the scales' shapes say the rest
