"""bitsandbytes: NF4 and FP4, with or without nested scales, and LLM.int8."""

from math import gcd

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.json_files import parse_json
from loaders.quantized.format import Format
from loaders.quantized.layer import FLOATS, QuantizedLayer, Scheme
from loaders.quantized.patterns import Modules
from loaders.quantized.settings import Settings
from loaders.quantized.weight import Code, ceil_div

_STATE_PARTS = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_SCALE_PARTS = ("weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map")
_STORAGE_DTYPES = (
    torch.uint8,
    torch.int8,
    *FLOATS,
)  # for FSDP's sake, bytes may be stored under a wider type
_USUAL_BLOCK_SIZE = 64  # each layer's state gives the real one, but the config does not


class FourBitLayer(QuantizedLayer):
    """Codes and scales run over the flattened weight, so a block may go on from one row into the next."""

    @staticmethod
    def columns_per_scale(block: int | None, inputs: int) -> int:
        return gcd(block or inputs, inputs)

    def check(self) -> None:
        state = self._read_state()
        state.choice("shape", of=[[self.outputs, self.inputs]])
        value_count = self.outputs * self.inputs
        self.block_size = state.group_size("blocksize") or value_count
        self.group_size = self.columns_per_scale(self.block_size, self.inputs)
        storage_dtype = self.expect("weight", _STORAGE_DTYPES).dtype
        self.codes_per_item = 2 * storage_dtype.itemsize
        self.expect("weight", _STORAGE_DTYPES, (ceil_div(value_count, self.codes_per_item), 1))
        self.expect("weight.quant_map", FLOATS, (16,))
        self.code = Code(4, table=tuple(self.read_part("weight.quant_map").tolist()))

        block_count = ceil_div(value_count, self.block_size)
        # With double quantisation, the scales are themselves quantised to 8 bits, in blocks of this size.
        self.nested_block_size = state.group_size("nested_blocksize", default=-1)
        if self.nested_block_size:
            self.expect("weight.absmax", [torch.uint8], (block_count,))
            self.expect("weight.nested_absmax", FLOATS, (ceil_div(block_count, self.nested_block_size),))
            self.expect("weight.nested_quant_map", FLOATS, (256,))
            self.nested_offset = state.number("nested_offset")
        else:
            self.expect("weight.absmax", FLOATS, (block_count,))

    def _read_state(self) -> Settings:
        """The layer's settings, which are stored as a tensor of JSON text."""
        part = next(part for part in _STATE_PARTS if self.stored(part))
        self.expect(part, [torch.uint8])
        name = f"{self.name}.{part}"
        return Settings(parse_json(self.read_part(part).numpy().tobytes(), name), name)

    def codes(self, rows: range, columns: range) -> Tensor:
        first_item, skipped = divmod(rows.start * self.inputs, self.codes_per_item)
        item_stop = ceil_div(rows.stop * self.inputs, self.codes_per_item)
        octets = self.read_part("weight", range(first_item, item_stop)).flatten().view(torch.uint8)
        flat_codes = torch.stack([octets >> 4, octets & 15], -1).flatten()
        whole_rows = flat_codes[skipped : skipped + len(rows) * self.inputs].view(len(rows), -1)
        return whole_rows[:, columns.start : columns.stop]

    def scales(self, rows: range) -> Tensor:
        group_starts = torch.arange(rows.start * self.inputs, rows.stop * self.inputs, self.group_size)
        blocks = group_starts.view(len(rows), -1) // self.block_size
        absmax = self.read_part("weight.absmax")[blocks]
        if not self.nested_block_size:
            return absmax
        levels = self.read_part("weight.nested_quant_map")[absmax.long()]
        outer_scales = self.read_part("weight.nested_absmax")[blocks // self.nested_block_size]
        return levels * outer_scales + self.nested_offset

    def zeros(self, rows: range) -> int:
        return 0


class EightBitLayer(QuantizedLayer):
    """LLM.int8: signed bytes, with each row's largest magnitude in the part "SCB"."""

    def check(self) -> None:
        self.expect("weight", [torch.int8], (self.outputs, self.inputs))
        self.expect("SCB", FLOATS, (self.outputs,))
        if self.stored("weight_format"):
            tiling = self.read_part("weight_format")
            if tiling.any():
                raise CheckpointError(
                    f"{self.name}.weight_format is {tiling.tolist()}, a GPU's tiling; only 0 is supported"
                )

    def codes(self, rows: range, columns: range) -> Tensor:
        return self.read_part("weight", rows, columns).view(torch.uint8) + 128

    def scales(self, rows: range) -> Tensor:
        return self.read_part("SCB", rows).float()[:, None] / 127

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
            self.marker_parts = ("SCB",)
            self.other_parts = ("weight", "weight_format")
            self.default_scheme = Scheme(EightBitLayer, bits=8)
            self.activations = "load_in_8bit"
        else:
            config.choice("load_in_4bit", "_load_in_4bit", of=[True])
            config.choice("bnb_4bit_quant_type", of=["nf4", "fp4"], default="fp4")
            self.marker_parts = _STATE_PARTS
            self.other_parts = ("weight", *_SCALE_PARTS)
            self.default_scheme = Scheme(FourBitLayer, bits=4, columns=_USUAL_BLOCK_SIZE)
