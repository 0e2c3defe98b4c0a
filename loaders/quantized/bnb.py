"""bitsandbytes: NF4 and FP4, with or without nested scales, and LLM.int8."""

import json
from math import gcd

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.quantized.format import Format
from loaders.quantized.layer import FLOATS, QuantizedLayer, Scheme
from loaders.quantized.patterns import Modules
from loaders.quantized.settings import Settings
from loaders.quantized.weight import Code, ceil_div

_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_USUAL_BLOCK = 64  # the config does not give it


class FourBitLayer(QuantizedLayer):
    """Codes and scales run over the flattened weight, so a block may go on from one row into the next."""

    @staticmethod
    def columns_per_scale(block: int | None, inputs: int) -> int:
        return gcd(block or inputs, inputs)

    def check(self) -> None:
        state, count = self._state(), self.outputs * self.inputs
        state.choice("shape", of=[[self.outputs, self.inputs]])
        self.block = state.group_size("blocksize") or count
        self.group_size = self.columns_per_scale(self.block, self.inputs)
        # For FSDP's sake the bytes may be stored under a wider type.
        self.per_item = 2 * self.expect("weight", [torch.uint8, torch.int8, *FLOATS]).dtype.itemsize
        self.expect("weight", [torch.uint8, torch.int8, *FLOATS], (ceil_div(count, self.per_item), 1))
        self.expect("weight.quant_map", FLOATS, (16,))
        self.code = Code(4, tuple(self.part("weight.quant_map").tolist()))
        blocks = ceil_div(count, self.block)
        self.nested_block = state.group_size("nested_blocksize", default=-1)
        self.expect("weight.absmax", [torch.uint8] if self.nested_block else FLOATS, (blocks,))
        if self.nested_block:
            self.expect("weight.nested_absmax", FLOATS, (ceil_div(blocks, self.nested_block),))
            self.expect("weight.nested_quant_map", FLOATS, (256,))
            self.nested_offset = state.number("nested_offset")

    def _state(self) -> Settings:
        part = next(filter(self.stored, _STATES))
        self.expect(part, [torch.uint8])
        try:
            fields = json.loads(self.part(part).numpy().tobytes())
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{self.name}.{part} is not valid JSON: {error}") from None
        return Settings(fields, f"{self.name}.{part}")

    def codes(self, rows: range, columns: range) -> Tensor:
        first, skipped = divmod(rows.start * self.inputs, self.per_item)
        items = self.part("weight", range(first, ceil_div(rows.stop * self.inputs, self.per_item)))
        octets = items.flatten().view(torch.uint8)
        flat = torch.stack([octets >> 4, octets & 15], -1).flatten()[skipped:]
        return flat[: len(rows) * self.inputs].view(len(rows), -1)[:, columns.start : columns.stop]

    def scales(self, rows: range) -> Tensor:
        starts = torch.arange(rows.start * self.inputs, rows.stop * self.inputs, self.group_size)
        blocks = starts.view(len(rows), -1) // self.block
        absmax = self.part("weight.absmax")[blocks]
        if not self.nested_block:
            return absmax
        outer = self.part("weight.nested_absmax")[blocks // self.nested_block]
        return self.part("weight.nested_quant_map")[absmax.long()] * outer + self.nested_offset

    def zeros(self, rows: range) -> int:
        return 0


class EightBitLayer(QuantizedLayer):
    def check(self) -> None:
        self.expect("weight", [torch.int8], (self.outputs, self.inputs))
        self.expect("SCB", FLOATS, (self.outputs,))
        if self.stored("weight_format") and (tiling := self.part("weight_format")).any():
            raise CheckpointError(
                f"{self.name}.weight_format is {tiling.tolist()}, a GPU's tiling; only 0 is supported"
            )

    def codes(self, rows: range, columns: range) -> Tensor:
        return self.part("weight", rows, columns).view(torch.uint8) + 128

    def scales(self, rows: range) -> Tensor:
        return self.part("SCB", rows).float()[:, None] / 127

    def zeros(self, rows: range) -> int:
        return 128


class BitsAndBytes(Format):
    def __init__(self, config: Settings) -> None:
        self.skipped = Modules(config.names("llm_int8_skip_modules"))
        # A layer's own state says how it is stored. The rest is about activations and devices.
        config.harmless("bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage")
        config.harmless("bnb_4bit_compute_dtype", "llm_int8_threshold", "llm_int8_enable_fp32_cpu_offload")
        config.harmless("_load_in_8bit", "llm_int8_has_fp16_weight")
        if config.get("load_in_8bit") or config.get("_load_in_8bit"):
            config.refuse("load_in_4bit", "llm_int8_has_fp16_weight")
            self.marks, self.parts = ("SCB",), ("weight", "weight_format")
            self.usual, self.activations = Scheme(EightBitLayer, 8), "load_in_8bit"
        else:
            config.choice("load_in_4bit", "_load_in_4bit", of=[True])
            config.choice("bnb_4bit_quant_type", of=["nf4", "fp4"], default="fp4")
            scales = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
            self.marks, self.parts = _STATES, ("weight", *(f"weight.{part}" for part in scales))
            self.usual = Scheme(FourBitLayer, 4, _USUAL_BLOCK)
