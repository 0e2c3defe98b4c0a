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
_LEVELS = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))
E2M1 = Code(4, _LEVELS, fp4=True)
MXFP4 = Code(4, _LEVELS, fp4=True, scale_dtype=torch.bfloat16)


class Fp4Layer(QuantizedLayer):
    """The first of a byte's two numbers is in its low bits."""

    fixed_code = E2M1
    scale_dtypes: tuple[torch.dtype, ...] = (*FLOATS, *E8M0)

    def check(self) -> None:
        self.code_part = self.stored_spelling("weight", "weight_packed")
        self.scale_part = self.stored_spelling("weight_scale", "weight_scale_inv", "scale")
        shape_by_row = (self.outputs, ceil_div(self.inputs, 2))
        shape_by_group = (self.outputs, self.group_count, self.group_size // 2)
        codes = self.expect(self.code_part, [torch.uint8, torch.int8], shape_by_row, shape_by_group)
        # How many inputs one step along the second axis of the stored codes covers.
        self.inputs_per_step = self.group_size if len(codes.shape) == 3 else 2
        self.expect(self.scale_part, self.scale_dtypes, (self.outputs, self.group_count))

    def codes(self, rows: range, columns: range) -> Tensor:
        first_step, skipped = divmod(columns.start, self.inputs_per_step)
        steps = range(first_step, ceil_div(columns.stop, self.inputs_per_step))
        octets = self.read_part(self.code_part, rows, steps).flatten(1)
        return unpack_fields(octets, 4)[:, skipped : skipped + len(columns)]

    def scales(self, rows: range) -> Tensor:
        return self.decode_scales(self.scale_part, self.read_part(self.scale_part, rows))

    def zeros(self, rows: range) -> int:
        return 0


class Mxfp4Layer(Fp4Layer):
    """Its scales are powers of two."""

    fixed_code = MXFP4
    scale_dtypes = E8M0


class Nvfp4Layer(Fp4Layer):
    """Its scales are e4m3 numbers, which one outer scale for the tensor multiplies, as ModelOpt stores it."""

    scale_dtypes = (torch.float8_e4m3fn,)
    outer_part = "weight_scale_2"

    def check(self) -> None:
        super().check()
        self.expect(self.outer_part, FLOATS, (), (1,))

    def scales(self, rows: range) -> Tensor:
        return super().scales(rows) * self.outer_scale()

    def outer_scale(self) -> Tensor:
        scale = self.read_part(self.outer_part).float()
        if not 0 <= float(scale) < torch.inf:
            raise CheckpointError(f"{self.tensor_name(self.outer_part)} is {float(scale)}")
        return scale


class DividedNvfp4Layer(Nvfp4Layer):
    """compressed-tensors stores the reciprocal of the outer scale."""

    outer_part = "weight_global_scale"

    def scales(self, rows: range) -> Tensor:
        divisor = self.outer_scale()
        if divisor == 0:
            raise CheckpointError(f"{self.tensor_name(self.outer_part)} is 0")
        return Fp4Layer.scales(self, rows) / divisor


class Mxfp4(Format):
    """gpt-oss's format, which is for stacks of experts alone."""

    marker_parts = ()
    other_parts = ()
    stack_suffixes = {"weight_scale": "_scales", "weight": "_blocks"}

    def __init__(self, config: Settings) -> None:
        config.harmless("dequantize")
        self.default_scheme = Scheme(Mxfp4Layer, bits=4, columns=32)
        self.skipped = Modules(config.names("modules_to_not_convert"))

    def covers(self, layer: str) -> bool:
        return ".experts." in layer and super().covers(layer)
