"""AWQ in its GEMM layout, in which each int32 word holds eight outputs' codes for one input."""

import torch
from torch import Tensor

from loaders.quantized.format import Format
from loaders.quantized.gptq import TOOL_SETTINGS
from loaders.quantized.layer import FLOATS, QuantizedLayer, Scheme
from loaders.quantized.patterns import Modules
from loaders.quantized.settings import Settings

_FIELD_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight outputs lies


class AwqLayer(QuantizedLayer):
    def check(self) -> None:
        self.expect("qweight", [torch.int32], (self.inputs, self.word_count(self.outputs)))
        self.expect("qzeros", [torch.int32], (self.group_count, self.word_count(self.outputs)))
        self.expect("scales", FLOATS, (self.group_count, self.outputs))

    def codes(self, rows: range, columns: range) -> Tensor:
        return self.read_fields("qweight", (columns, rows), axis=1, order=_FIELD_ORDER).T

    def scales(self, rows: range) -> Tensor:
        return self.read_part("scales", range(self.group_count), rows).T

    def zeros(self, rows: range) -> Tensor:
        return self.read_fields("qzeros", (range(self.group_count), rows), axis=1, order=_FIELD_ORDER).T


class Awq(Format):
    marker_parts = ("qweight",)
    other_parts = ("qzeros", "scales")

    def __init__(self, config: Settings) -> None:
        for spelling in ("version", "format", "checkpoint_format"):
            config.choice(spelling, of=["gemm"], default="gemm")
        if config.get("backend") == "llm-awq":
            config.refuse("backend")
        config.choice("zero_point", of=[True], default=True)
        config.refuse("adapter", "rotation")
        config.choice("pack_dtype", of=["int32"], default="int32")
        config.harmless(*TOOL_SETTINGS, "desc_act", "lm_head", "modules_in_block_to_quantize")
        config.harmless("do_fuse", "fuse_max_seq_len", "modules_to_fuse")
        bits = config.choice("bits", "w_bit", of=[4], default=4)
        self.default_scheme = Scheme(
            AwqLayer, bits, config.group_size("group_size", "q_group_size", default=128)
        )
        self.skipped = Modules(config.names("modules_to_not_convert"))
