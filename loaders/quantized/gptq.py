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

# How the weights were chosen, and which kernel the tool would run.
TOOL_SETTINGS = (
    *("sym", "damp_percent", "damp_auto_increment", "true_sequential", "act_group_aware", "mse", "meta"),
    *("dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs", "method"),
    *("block_name_to_quantize", "module_name_preceding_first_block", "model_name_or_path"),
    *("model_file_base_name", "backend", "use_cuda_fp16", "use_exllama", "disable_exllama"),
    *("exllama_config", "max_input_length"),
)
# What GPTQModel subtracts from a row's words in turn, by the number of bits. It is 1 for each field, but not
# for 3 bits.
_WORD_OFFSETS = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}


class GptqV2Layer(QuantizedLayer):
    def check(self) -> None:
        self.expect("qweight", [torch.int32], (self.words(self.inputs), self.outputs))
        self.expect("qzeros", [torch.int32], (self.group_count, self.words(self.outputs)))
        self.expect("scales", FLOATS, (self.group_count, self.outputs))
        self.expect_group_index("g_idx")

    def codes(self, rows: range, columns: range) -> Tensor:
        return self.fields("qweight", (columns, rows), axis=0).T

    def scales(self, rows: range) -> Tensor:
        return self.part("scales", range(self.group_count), rows).T

    def zeros(self, rows: range) -> Tensor:
        return self.fields("qzeros", (range(self.group_count), rows), axis=1).T


class GptqV1Layer(GptqV2Layer):
    def zeros(self, rows: range) -> Tensor:
        """They are stored less one, so a field of all ones is a zero point of 0."""
        return (super().zeros(rows) + 1) & (2**self.scheme.bits - 1)


class GptqV1WordLayer(GptqV2Layer):
    """The subtraction was made on whole words, so a zero point of 0 has borrowed from the next one."""

    def part(self, part: str, *box: range) -> Tensor:
        stored = super().part(part, *box)
        if part != "qzeros":
            return stored
        offsets = torch.tensor(_WORD_OFFSETS[self.scheme.bits])
        return (stored + offsets[torch.arange(box[1].start, box[1].stop) % len(offsets)]).int()


class Gptq(Format):
    marks = ("qweight",)
    parts = ("qzeros", "scales", "g_idx")

    def __init__(self, config: Settings) -> None:
        config.refuse("is_marlin_format", "rotation")
        config.harmless("lm_head")  # only `covers` needs it
        config.choice("pack_dtype", of=["int32"], default="int32")
        self.version = config.choice("checkpoint_format", "format", of=["gptq", "gptq_v2"], default="gptq")
        self.writer = _gptqmodel_version(config)
        self.activations = "activation" if config.get("activation") else None
        self.config, self.usual = config, self._scheme(config, config)
        # GPTQModel's settings for some layers: by pattern, after "+:", or after "-:" to leave them out.
        dynamic = config.section("dynamic")
        dynamic.harmless(*dynamic.fields)
        self.special = [
            None if pattern.startswith("-:") else self._scheme(dynamic.section(pattern), config)
            for pattern in dynamic.fields
        ]
        self.patterns = Patterns.of_regexes(
            key.removeprefix("+:").removeprefix("-:") for key in dynamic.fields
        )
        steps = config.get("modules_in_block_to_quantize")
        self.chosen = Modules(_module_names(steps)) if steps else None

    def _scheme(self, own: Settings, usual: Settings) -> Scheme:
        own.harmless(*TOOL_SETTINGS)
        own.refuse("adapter")
        bits = own.choice("bits", of=[2, 3, 4, 8], default=usual.get("bits"))
        columns = own.group_size("group_size", default=usual.get("group_size", default=-1))
        reordered, static = (own.get(key, default=usual.get(key)) for key in ("desc_act", "static_groups"))
        return Scheme(self._kind(bits), bits, columns, act_order=bool(reordered and columns and not static))

    def _kind(self, bits: int) -> type[QuantizedLayer]:
        if self.version == "gptq_v2":
            return GptqV2Layer
        if self.writer is None:
            # The two readings differ only after a zero point of 0, which AutoGPTQ cannot store.
            return GptqV1Layer if bits == 3 else GptqV1WordLayer
        by_field_from = (7, 0, 0) if bits == 3 else (7, 7, 1)
        return GptqV1WordLayer if self.writer < by_field_from else GptqV1Layer

    def scheme_under(self, names: Sequence[str]) -> Scheme | None:
        index = self.patterns.first_match(names)
        return self.usual if index is None else self.special[index]

    def covers(self, layer: str) -> bool:
        names = spellings(layer)
        if "lm_head" in names:
            return bool(self.config.get("lm_head"))
        return self.chosen.hold(names) if self.chosen else super().covers(layer)


def _module_names(steps: Any) -> list[str]:
    """Those of `modules_in_block_to_quantize`, which lists the modules of each step."""
    if not isinstance(steps, list | tuple):
        return [str(steps)]
    return [name for step in steps for name in _module_names(step)]


def _gptqmodel_version(config: Settings) -> tuple[int, ...] | None:
    """That of the GPTQModel which wrote the checkpoint, if one did."""
    meta = config.get("meta")
    writers = str(meta.get("quantizer")) if isinstance(meta, dict) else ""
    found = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", writers.lower())
    return tuple(map(int, found.groups())) if found else None
