"""The formats of NVIDIA's Model Optimizer."""

from loaders.quantized.format import Format
from loaders.quantized.fp4 import Nvfp4Layer
from loaders.quantized.fp8 import Fp8, Fp8Layer, check_cache_scheme
from loaders.quantized.layer import Scheme
from loaders.quantized.patterns import Modules, Patterns, spellings
from loaders.quantized.settings import Settings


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
