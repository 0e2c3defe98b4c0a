"""GPTQ, as AutoGPTQ, GPTQModel and Optimum write it."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loaders.quantized.format import Format
from loaders.quantized.layer import FLOATS, QuantizedLayer, Scheme
from loaders.quantized.patterns import Modules, Patterns, spellings
from loaders.quantized.settings import Settings

# These say how the weights were chosen, and which kernel the tool would run.
TOOL_SETTINGS = (
    "sym",
    "damp_percent",
    "damp_auto_increment",
    "true_sequential",
    "act_group_aware",
    "mse",
    "meta",
    "dataset",
    "tokenizer",
    "batch_size",
    "pad_token_id",
    "model_seqlen",
    "cache_block_outputs",
    "method",
    "block_name_to_quantize",
    "module_name_preceding_first_block",
    "model_name_or_path",
    "model_file_base_name",
    "backend",
    "use_cuda_fp16",
    "use_exllama",
    "disable_exllama",
    "exllama_config",
    "max_input_length",
)
# For each number of bits, what GPTQModel subtracts in turn from the words of a row of zero points. It amounts
# to 1 for each field, except with 3 bits.
_WORD_OFFSETS = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}


class GptqV2Layer(QuantizedLayer):
    """Codes are packed into int32 words along the inputs, and zero points along the outputs."""

    def check(self) -> None:
        self.expect("qweight", [torch.int32], (self.word_count(self.inputs), self.outputs))
        self.expect("qzeros", [torch.int32], (self.group_count, self.word_count(self.outputs)))
        self.expect("scales", FLOATS, (self.group_count, self.outputs))
        self.expect_group_index("g_idx")

    def codes(self, rows: range, columns: range) -> Tensor:
        return self.read_fields("qweight", (columns, rows), axis=0).T

    def scales(self, rows: range) -> Tensor:
        return self.read_part("scales", range(self.group_count), rows).T

    def zeros(self, rows: range) -> Tensor:
        return self.read_fields("qzeros", (range(self.group_count), rows), axis=1).T


class GptqV1Layer(GptqV2Layer):
    """Each zero point is stored less one, so a field of all ones is a zero point of 0."""

    def zeros(self, rows: range) -> Tensor:
        return (super().zeros(rows) + 1) & (2**self.scheme.bits - 1)


class GptqV1WordLayer(GptqV2Layer):
    """The ones were subtracted from whole words, so a zero point of 0 has borrowed from the next field."""

    def read_part(self, part: str, *box: range) -> Tensor:
        stored = super().read_part(part, *box)
        if part != "qzeros":
            return stored
        _, words = box
        cycle = torch.tensor(_WORD_OFFSETS[self.scheme.bits])
        offsets = cycle[torch.arange(words.start, words.stop) % len(cycle)]
        return (stored + offsets).int()


class Gptq(Format):
    marker_parts = ("qweight",)
    other_parts = ("qzeros", "scales", "g_idx")

    def __init__(self, config: Settings) -> None:
        config.refuse("is_marlin_format", "rotation")
        self.quantizes_head = bool(config.get("lm_head"))
        config.choice("pack_dtype", of=["int32"], default="int32")
        self.version = config.choice("checkpoint_format", "format", of=["gptq", "gptq_v2"], default="gptq")
        self.gptqmodel_version = _gptqmodel_version(config)
        self.activations = "activation" if config.get("activation") else None
        self.default_scheme = self._read_scheme(config, defaults=config)

        # GPTQModel's `dynamic` gives other settings to the layers that match a pattern. The pattern may start
        # with "+:", or with "-:" to leave those layers unquantised.
        dynamic = config.section("dynamic")
        dynamic.harmless(*dynamic.fields)
        self.dynamic_schemes: list[Scheme | None] = []
        for pattern in dynamic.fields:
            if pattern.startswith("-:"):
                self.dynamic_schemes.append(None)
            else:
                self.dynamic_schemes.append(self._read_scheme(dynamic.section(pattern), defaults=config))
        regexes = [pattern.removeprefix("+:").removeprefix("-:") for pattern in dynamic.fields]
        self.dynamic_patterns = Patterns.of_regexes(regexes)

        steps = config.get("modules_in_block_to_quantize")
        self.quantized_modules = Modules(_module_names(steps)) if steps else None

    def scheme_for_names(self, names: Sequence[str]) -> Scheme | None:
        index = self.dynamic_patterns.first_match(names)
        return self.default_scheme if index is None else self.dynamic_schemes[index]

    def covers(self, layer: str) -> bool:
        names = spellings(layer)
        if "lm_head" in names:
            return self.quantizes_head
        if self.quantized_modules:
            return self.quantized_modules.include(names)
        return super().covers(layer)

    def _read_scheme(self, settings: Settings, defaults: Settings) -> Scheme:
        settings.harmless(*TOOL_SETTINGS)
        settings.refuse("adapter")
        bits = settings.choice("bits", of=[2, 3, 4, 8], default=defaults.get("bits"))
        group_size = settings.group_size("group_size", default=defaults.get("group_size", default=-1))
        desc_act = settings.get("desc_act", default=defaults.get("desc_act"))
        static_groups = settings.get("static_groups", default=defaults.get("static_groups"))
        act_order = bool(desc_act and group_size and not static_groups)
        return Scheme(self._layer_class(bits), bits, columns=group_size, act_order=act_order)

    def _layer_class(self, bits: int) -> type[QuantizedLayer]:
        """In version 1, the tool that wrote the checkpoint decides how one was taken off each zero point."""
        if self.version == "gptq_v2":
            return GptqV2Layer
        if self.gptqmodel_version is None:
            # The two readings differ only after a zero point of 0, which AutoGPTQ cannot store.
            return GptqV1Layer if bits == 3 else GptqV1WordLayer
        first_version_by_field = (7, 0, 0) if bits == 3 else (7, 7, 1)
        return GptqV1WordLayer if self.gptqmodel_version < first_version_by_field else GptqV1Layer


def _module_names(steps: Any) -> list[str]:
    """The names in `modules_in_block_to_quantize`, which has a list of modules for each step of the tool."""
    if not isinstance(steps, list | tuple):
        return [str(steps)]
    return [name for step in steps for name in _module_names(step)]


def _gptqmodel_version(config: Settings) -> tuple[int, ...] | None:
    """The version of the GPTQModel that wrote the checkpoint, if that tool did."""
    meta = config.get("meta")
    tools = str(meta.get("quantizer")) if isinstance(meta, dict) else ""
    match = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", tools.lower())
    return tuple(map(int, match.groups())) if match else None
