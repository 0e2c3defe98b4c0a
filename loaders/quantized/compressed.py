"""compressed-tensors: integers, FP8, MXFP4 and NVFP4."""

import re
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.quantized.block_layer import BlockLayer
from loaders.quantized.format import Format
from loaders.quantized.fp4 import DividedNvfp4Layer, Fp4Layer, Mxfp4Layer
from loaders.quantized.fp8 import Fp8Layer, check_cache_scheme
from loaders.quantized.layer import INTEGERS, QuantizedLayer, Scheme
from loaders.quantized.patterns import Patterns, spellings
from loaders.quantized.settings import Settings

_ZEROS = "weight_zero_point"
_EMBEDDING = re.compile(r"(embed_\w+|_embeddings?|wte|wpe)$")


class IntLayer(BlockLayer):
    """Signed values, a byte each. Codes and zero points are both moved up by `offset`."""

    @property
    def offset(self) -> int:
        return 2 ** (self.scheme.bits - 1)

    def check(self) -> None:
        self.check_codes()
        self.expect_scales("weight_scale")
        self.expect_group_index("weight_g_idx")
        stored = self.stored(_ZEROS)
        self.packed_zeros = stored is not None and stored.dtype == torch.int32
        if self.packed_zeros:
            self.expect(_ZEROS, [torch.int32], (self.words(self.outputs), self.group_count))
        elif stored or not self.scheme.symmetric:
            self.expect_grid(_ZEROS, torch.int8)

    def check_codes(self) -> None:
        self.expect("weight", [torch.int8], (self.outputs, self.inputs))

    def codes(self, rows: range, columns: range) -> Tensor:
        return self.part("weight", rows, columns).view(torch.uint8) + self.offset

    def zeros(self, rows: range) -> Tensor | int:
        if self.packed_zeros:
            return self.fields(_ZEROS, (rows, range(self.group_count)), axis=0)
        return self.grid_rows(_ZEROS, rows).byte() + self.offset if self.stored(_ZEROS) else self.offset


class PackedLayer(IntLayer):
    def check_codes(self) -> None:
        self.expect("weight_packed", [torch.int32], (self.outputs, self.words(self.inputs)))
        self.expect("weight_shape", INTEGERS, (2,))
        if (shape := self.part("weight_shape").tolist()) != [self.outputs, self.inputs]:
            raise CheckpointError(
                f"{self.name}.weight_shape is {shape}, but the config gives {[self.outputs, self.inputs]}"
            )

    def codes(self, rows: range, columns: range) -> Tensor:
        return self.fields("weight_packed", (rows, columns), axis=1)


_KINDS: dict[str, dict[str, type[QuantizedLayer]]] = {
    "pack-quantized": {"int": PackedLayer},
    "int-quantized": {"int": IntLayer},
    "float-quantized": {"float": Fp8Layer},
    "naive-quantized": {"int": IntLayer, "float": Fp8Layer},
    "mxfp8-quantized": {"float": Fp8Layer},
    "mxfp4-pack-quantized": {"float": Mxfp4Layer},
    "nvfp4-pack-quantized": {"float": DividedNvfp4Layer},
}


def _scheme(weights: Settings, layout: str) -> Scheme:
    weights.refuse("sub_block_structure")
    # The tensors have their own types, and scales that are `dynamic` are not among them.
    weights.harmless("observer", "observer_kwargs", "scale_dtype", "zp_dtype", "dynamic")
    weights.harmless("type", "num_bits", "symmetric", "strategy", "actorder", "group_size", "block_structure")
    weights.refuse_unread()
    kinds = _KINDS[layout]
    kind = kinds[weights.choice("type", of=list(kinds), default="int")]
    if issubclass(kind, Fp4Layer):
        weights.choice("num_bits", of=[4])
        weights.choice("symmetric", of=[True], default=True)
        weights.choice("strategy", of=["group", "tensor_group"], default="group")
        weights.choice("actorder", of=[None, False, "weight", "static"])
        return Scheme(kind, 4, weights.choice("group_size", of=[32 if kind is Mxfp4Layer else 16]))
    bits = weights.choice("num_bits", of=[8] if kind is Fp8Layer else range(1, 9), default=8)
    symmetric = weights.choice("symmetric", of=[True] if kind is Fp8Layer else [True, False], default=True)
    implied = "group" if weights.get("group_size") else "tensor"
    strategy = weights.choice("strategy", of=["tensor", "channel", "group", "block"], default=implied)
    rows, columns = 1, weights.group_size("group_size") if strategy == "group" else None
    if strategy == "block":
        rows, columns = weights.block("block_structure")
    act_order = weights.get("actorder") in (True, "group", "dynamic")
    return Scheme(kind, 8 if kind is IntLayer else bits, columns, rows, act_order, symmetric)


class CompressedTensors(Format):
    marks = ("weight_scale",)
    parts = (
        *("weight", "weight_packed", "weight_shape", "weight_g_idx", _ZEROS),
        *("input_scale", "input_zero_point", "output_zero_point"),
        *("weight_global_scale", "input_global_scale"),
    )

    def __init__(self, config: Settings) -> None:
        config.refuse("transform_config", "moe_sparsity_config")
        config.harmless("quantization_status", "global_compression_ratio", "version", "format")
        config.harmless("run_compressed", "dequantize", "use_optimized_inference")
        sparsity = config.section("sparsity_config")
        sparsity.choice("format", of=["dense"], default="dense")
        sparsity.harmless(*sparsity.fields)  # the zeros are stored like any other value
        check_cache_scheme(config)
        self.ignored = set(config.names("ignore"))
        self.ignored_patterns = _patterns(self.ignored)
        self.targets: dict[str, Scheme | None] = {}
        groups = config.section("config_groups")
        for group in map(groups.section, groups.fields):
            scheme = None
            group.harmless("format")
            if group.get("weights"):
                layout = (group if group.get("format") else config).choice("format", of=list(_KINDS))
                scheme = _scheme(group.section("weights"), layout)
            self.targets |= dict.fromkeys(group.names("targets"), scheme)
            for setting in filter(group.get, ("input_activations", "output_activations")):
                self.activations = setting
            group.refuse_unread()
        self.pattern_targets = sorted(target for target in self.targets if target.startswith("re:"))
        self.patterns = _patterns(self.pattern_targets)

    def scheme_under(self, names: Sequence[str]) -> Scheme | None:
        """A layer's own name comes before a pattern, and that before its class."""
        for name in names:
            if name in self.targets:
                return self.targets[name]
        index = self.patterns.first_match(names)
        return self.targets.get(_class_of(names[0]) if index is None else self.pattern_targets[index])

    def covers(self, layer: str) -> bool:
        names = spellings(layer)
        if not self.ignored.isdisjoint((*names, _class_of(layer))):
            return False
        return self.ignored_patterns.first_match(names) is None


def _patterns(targets: Iterable[str]) -> Patterns:
    return Patterns.of_regexes(target.removeprefix("re:") for target in targets if target.startswith("re:"))


def _class_of(layer: str) -> str:
    return "Embedding" if _EMBEDDING.search(layer) else "Linear"
