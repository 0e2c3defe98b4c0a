"""MXFP4 and NVFP4: e2m1 numbers, two to a byte, with a scale for each few inputs of a row."""

import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.quantized.format import Format
from loaders.quantized.layer import E8M0, FLOATS, QuantizedLayer, Scheme
from loaders.quantized.patterns import Modules
from loaders.quantized.settings import Settings
from loaders.quantized.weight import Code, ceil_div, unpack_fields

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEVELS = (*_MAGNITUDES, *(-each for each in _MAGNITUDES))
E2M1 = Code(4, _LEVELS, fp4=True)
MXFP4 = Code(4, _LEVELS, fp4=True, scale_dtype=torch.bfloat16)


class Fp4Layer(QuantizedLayer):
    """The first of a byte's two numbers is in its low bits."""

    fixed_code = E2M1
    scale_dtypes: tuple[torch.dtype, ...] = (*FLOATS, *E8M0)

    def check(self) -> None:
        self.code_part = self.first_stored("weight", "weight_packed")
        self.scale_part = self.first_stored("weight_scale", "weight_scale_inv", "scale")
        shapes = (
            (self.outputs, ceil_div(self.inputs, 2)),
            (self.outputs, self.group_count, self.group_size // 2),
        )
        self.by_group = len(self.expect(self.code_part, [torch.uint8, torch.int8], *shapes).shape) == 3
        self.expect(self.scale_part, self.scale_dtypes, (self.outputs, self.group_count))

    def codes(self, rows: range, columns: range) -> Tensor:
        unit = self.group_size if self.by_group else 2
        span = range(columns.start // unit, ceil_div(columns.stop, unit))
        fields = unpack_fields(self.part(self.code_part, rows, span).flatten(1), 4)
        return fields[:, columns.start % unit :][:, : len(columns)]

    def scales(self, rows: range) -> Tensor:
        return self.numbers(self.scale_part, self.part(self.scale_part, rows))

    def zeros(self, rows: range) -> int:
        return 0


class Mxfp4Layer(Fp4Layer):
    """Its scales are powers of two."""

    fixed_code, scale_dtypes = MXFP4, E8M0


class Nvfp4Layer(Fp4Layer):
    """E4m3 scales, times ModelOpt's `weight_scale_2`."""

    scale_dtypes, outer_part = (torch.float8_e4m3fn,), "weight_scale_2"

    def check(self) -> None:
        super().check()
        self.expect(self.outer_part, FLOATS, (), (1,))

    def scales(self, rows: range) -> Tensor:
        return super().scales(rows) * self.outer_scale()

    def outer_scale(self) -> Tensor:
        scale = self.part(self.outer_part).float()
        if not 0 <= float(scale) < torch.inf:
            raise CheckpointError(f"{self.tensor_name(self.outer_part)} is {float(scale)}")
        return scale


class DividedNvfp4Layer(Nvfp4Layer):
    """compressed-tensors stores the reciprocal."""

    outer_part = "weight_global_scale"

    def scales(self, rows: range) -> Tensor:
        if not (outer := self.outer_scale()):
            raise CheckpointError(f"{self.tensor_name(self.outer_part)} is 0")
        return Fp4Layer.scales(self, rows) / outer


class Mxfp4(Format):
    """gpt-oss's format, which is for stacks of experts alone."""

    marks = parts = ()
    stack_parts = {"weight_scale": "_scales", "weight": "_blocks"}

    def __init__(self, config: Settings) -> None:
        config.harmless("dequantize")
        self.usual = Scheme(Mxfp4Layer, 4, 32)
        self.skipped = Modules(config.names("modules_to_not_convert"))

    def covers(self, layer: str) -> bool:
        return ".experts." in layer and super().covers(layer)
