"""The formats of NVIDIA's Model Optimizer."""

from loaders.quantized.format import Format
from loaders.quantized.fp4 import Nvfp4Layer
from loaders.quantized.fp8 import Fp8, Fp8Layer, check_cache_scheme
from loaders.quantized.layer import Scheme
from loaders.quantized.patterns import Modules, Patterns, spellings
from loaders.quantized.settings import Settings

_WEIGHT_ONLY = ("fp8_pb_wo", "w4a16_nvfp4")
_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "w4a16_nvfp4")


class ModelOpt(Format):
    marker_parts = ("weight_scale", "weight_scale_inv")
    other_parts = (*Fp8.other_parts, "weight_scale_2")

    def __init__(self, config: Settings) -> None:
        config.harmless("producer", "quant_library")
        if config.get("quantization"):  # `hf_quant_config.json` holds the same settings in a section
            config = config.section("quantization")
        config.harmless("config_groups", "group_size")  # these only spell out quant_algo
        algorithm = config.choice("quant_algo", of=_ALGORITHMS)
        config.choice("kv_cache_quant_algo", of=[None, "fp8"])
        check_cache_scheme(config)
        if algorithm.endswith("nvfp4"):
            group_size = config.choice("group_size", of=[16], default=16)
            self.default_scheme = Scheme(Nvfp4Layer, bits=4, columns=group_size)
        elif algorithm == "fp8_pb_wo":
            self.default_scheme = Scheme(Fp8Layer, bits=8, columns=128, rows=128)
        else:
            self.default_scheme = Scheme(Fp8Layer, bits=8)
        if algorithm not in _WEIGHT_ONLY:
            self.activations = f"quant_algo: {algorithm.upper()}"
        excluded = config.names("ignore", "exclude_modules")  # each is a module's name or a glob
        self.skipped = Modules(excluded)
        self.skipped_globs = Patterns.of_globs(excluded)

    def covers(self, layer: str) -> bool:
        return super().covers(layer) and self.skipped_globs.first_match(spellings(layer)) is None
