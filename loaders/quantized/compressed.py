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
    """Signed values, a byte each. Adding `offset` to them and to the zero points makes both unsigned."""

    @property
    def offset(self) -> int:
        return 2 ** (self.scheme.bits - 1)

    def check(self) -> None:
        self.check_codes()
        self.expect_scales("weight_scale")
        self.expect_group_index("weight_g_idx")
        zeros = self.stored(_ZEROS)
        self.has_packed_zeros = zeros is not None and zeros.dtype == torch.int32
        if self.has_packed_zeros:
            self.expect(_ZEROS, [torch.int32], (self.word_count(self.outputs), self.group_count))
        elif zeros or not self.scheme.symmetric:
            self.expect_grid(_ZEROS, torch.int8)

    def check_codes(self) -> None:
        self.expect("weight", [torch.int8], (self.outputs, self.inputs))

    def codes(self, rows: range, columns: range) -> Tensor:
        return self.read_part("weight", rows, columns).view(torch.uint8) + self.offset

    def zeros(self, rows: range) -> Tensor | int:
        if self.has_packed_zeros:
            return self.read_fields(_ZEROS, (rows, range(self.group_count)), axis=0)
        if self.stored(_ZEROS):
            return self.read_grid(_ZEROS, rows).byte() + self.offset
        return self.offset


class PackedLayer(IntLayer):
    """Unsigned codes, packed into int32 words along the inputs."""

    def check_codes(self) -> None:
        self.expect("weight_packed", [torch.int32], (self.outputs, self.word_count(self.inputs)))
        self.expect("weight_shape", INTEGERS, (2,))
        shape = self.read_part("weight_shape").tolist()
        if shape != [self.outputs, self.inputs]:
            raise CheckpointError(
                f"{self.name}.weight_shape is {shape}, but the config gives {[self.outputs, self.inputs]}"
            )

    def codes(self, rows: range, columns: range) -> Tensor:
        return self.read_fields("weight_packed", (rows, columns), axis=1)


# The class that reads a layer, by the config's `format` and then by the weights' `type`.
_LAYER_CLASSES: dict[str, dict[str, type[QuantizedLayer]]] = {
    "pack-quantized": {"int": PackedLayer},
    "int-quantized": {"int": IntLayer},
    "float-quantized": {"float": Fp8Layer},
    "naive-quantized": {"int": IntLayer, "float": Fp8Layer},
    "mxfp8-quantized": {"float": Fp8Layer},
    "mxfp4-pack-quantized": {"float": Mxfp4Layer},
    "nvfp4-pack-quantized": {"float": DividedNvfp4Layer},
}


class CompressedTensors(Format):
    """Its config has groups, each of which gives a scheme to some *targets*.

    A target is a layer's name, a class such as "Linear", or "re:" and a regular expression.
    """

    marker_parts = ("weight_scale",)
    other_parts = (
        "weight",
        "weight_packed",
        "weight_shape",
        "weight_g_idx",
        _ZEROS,
        "input_scale",
        "input_zero_point",
        "output_zero_point",
        "weight_global_scale",
        "input_global_scale",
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
        self.ignored_patterns = _patterns_among(self.ignored)
        self.schemes: dict[str, Scheme | None] = {}  # by target
        groups = config.section("config_groups")
        for name in groups.fields:
            self._read_group(groups.section(name), config)
        self.pattern_targets = sorted(target for target in self.schemes if target.startswith("re:"))
        self.patterns = _patterns_among(self.pattern_targets)

    def scheme_for_names(self, names: Sequence[str]) -> Scheme | None:
        """A layer's own name comes before a pattern, and a pattern before the layer's class."""
        for name in names:
            if name in self.schemes:
                return self.schemes[name]
        index = self.patterns.first_match(names)
        if index is not None:
            return self.schemes[self.pattern_targets[index]]
        return self.schemes.get(_class_name(names[0]))

    def covers(self, layer: str) -> bool:
        names = spellings(layer)
        if not self.ignored.isdisjoint((*names, _class_name(layer))):
            return False
        return self.ignored_patterns.first_match(names) is None

    def _read_group(self, group: Settings, config: Settings) -> None:
        group.harmless("format")
        scheme = None
        if group.get("weights"):
            section_with_format = group if group.get("format") else config
            storage_format = section_with_format.choice("format", of=list(_LAYER_CLASSES))
            scheme = _read_scheme(group.section("weights"), storage_format)
        for target in group.names("targets"):
            self.schemes[target] = scheme
        for setting in ("input_activations", "output_activations"):
            if group.get(setting):
                self.activations = setting
        group.refuse_unread()


def _read_scheme(weights: Settings, storage_format: str) -> Scheme:
    weights.refuse("sub_block_structure")
    # The tensors have their own types, and scales that are `dynamic` are not among them.
    weights.harmless("observer", "observer_kwargs", "scale_dtype", "zp_dtype", "dynamic")
    # These are read below, as far as they apply to the type.
    weights.harmless("type", "num_bits", "symmetric", "strategy", "actorder", "group_size", "block_structure")
    weights.refuse_unread()
    classes = _LAYER_CLASSES[storage_format]
    kind = classes[weights.choice("type", of=list(classes), default="int")]
    if issubclass(kind, Fp4Layer):
        return _fp4_scheme(weights, kind)
    return _block_scheme(weights, kind)


def _fp4_scheme(weights: Settings, kind: type[Fp4Layer]) -> Scheme:
    weights.choice("num_bits", of=[4])
    weights.choice("symmetric", of=[True], default=True)
    weights.choice("strategy", of=["group", "tensor_group"], default="group")
    weights.choice("actorder", of=[None, False, "weight", "static"])
    group_size = weights.choice("group_size", of=[32 if kind is Mxfp4Layer else 16])
    return Scheme(kind, bits=4, columns=group_size)


def _block_scheme(weights: Settings, kind: type[QuantizedLayer]) -> Scheme:
    is_fp8 = kind is Fp8Layer
    bits = weights.choice("num_bits", of=[8] if is_fp8 else range(1, 9), default=8)
    if kind is IntLayer:
        bits = 8  # unpacked codes take a byte each, however few bits they use
    symmetric = weights.choice("symmetric", of=[True] if is_fp8 else [True, False], default=True)
    implied_strategy = "group" if weights.get("group_size") else "tensor"
    strategy = weights.choice(
        "strategy", of=["tensor", "channel", "group", "block"], default=implied_strategy
    )
    rows = 1
    columns = None
    if strategy == "group":
        columns = weights.group_size("group_size")
    elif strategy == "block":
        rows, columns = weights.block_size("block_structure")
    act_order = weights.get("actorder") in (True, "group", "dynamic")
    return Scheme(kind, bits, columns=columns, rows=rows, act_order=act_order, symmetric=symmetric)


def _patterns_among(targets: Iterable[str]) -> Patterns:
    return Patterns.of_regexes(target.removeprefix("re:") for target in targets if target.startswith("re:"))


def _class_name(layer: str) -> str:
    return "Embedding" if _EMBEDDING.search(layer) else "Linear"
