"""Products of quantised weights with float inputs, through zoo/kernels/cpu/quantized.c."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loaders.quantized import Code, Quantized
from parallel.matrix import Matrix
from parallel.native import Argument
from zoo.kernels.cpu.kernels import CpuKernels
from zoo.kernels.cpu.library import array, dtype_code, operand
from zoo.kernels.quantized.matrix import QuantizedMatrix

_INT4, _TABLE4, _INT8, _E4M3 = range(4)  # as in quantized.h


def _kind_of(code: Code) -> int:
    if code.fp8:
        return _E4M3
    if code.table:
        return _TABLE4
    return _INT4 if code.bits == 4 else _INT8


def cpu_panel(kernels: CpuKernels) -> int:
    return 2 * kernels.library.lanes


def on_huge_pages(kernels: CpuKernels, tensor: Tensor) -> Tensor:
    return kernels.memory.take(tensor.nbytes).view(tensor.dtype).view_as(tensor).copy_(tensor)


class NativeMatrix(Matrix):
    """Calls the entry points `{_name}_product` and `{_name}_values`.

    Their struct is a `Product` of blocks.h, which begins with `_weight`, and then `_coding`.
    """

    _name: str
    _weight: tuple[Argument, ...]
    _coding: tuple[Argument, ...]
    kernels: CpuKernels
    dtype: torch.dtype
    routed: bool
    experts: int
    outputs: int
    inputs: int

    def product(self, x: Tensor, bias: Tensor | None = None, *, precise: bool = False) -> Tensor:
        out = self.kernels.results.empty((x.shape[0], self.outputs), torch.float32 if precise else x.dtype)
        return self._multiply(x, 1, None, bias, out)

    def routed_product(self, x: Tensor, experts: Tensor) -> Tensor:
        tokens, k = experts.shape
        out = self.kernels.results.empty((tokens, k, self.outputs), x.dtype)
        return self._multiply(x, k, array(experts, torch.int64, tokens, k), None, out)

    def dense(self) -> Tensor:
        out = self._written("values", (self.experts, self.inputs, self.outputs)).mT
        return out if self.routed else out[0]

    def _written(self, entry: str, shape: tuple[int, ...], *rest: Argument) -> Tensor:
        out = torch.empty(shape, dtype=self.dtype, device="cpu")
        no_inputs = (None,) * 9
        self.kernels.library.run(
            f"{self._name}_{entry}", *self._weight, *no_inputs, out, 0, *self._coding, *rest
        )
        return out

    def _multiply(
        self, x: Tensor, k: int, experts: Tensor | None, bias: Tensor | None, out: Tensor
    ) -> Tensor:
        if x.shape[-1] != self.inputs:
            raise ValueError(f"a weight with {self.inputs} inputs cannot multiply shape {tuple(x.shape)}")
        tokens = out.shape[0]
        rows = (*operand(x[:, None] if x.dim() == 2 else x, (tokens, k, self.inputs)), tokens, k, experts)
        result = (*operand(bias, (self.outputs,))[:2], out, dtype_code(out.dtype))
        self.kernels.library.run(f"{self._name}_product", *self._weight, *rows, *result, *self._coding)
        return out


class CpuQuantizedMatrix(NativeMatrix, QuantizedMatrix):
    _name = "quantized"

    def __init__(
        self,
        experts: Sequence[Quantized],
        routed: bool,
        dtype: torch.dtype,
        device: torch.device,
        kernels: CpuKernels,
    ) -> None:
        super().__init__(experts, routed, dtype, device, cpu_panel(kernels))
        self.kernels = kernels
        self.experts = len(experts)
        code = self.code
        self.words, self.scales = (on_huge_pages(kernels, tensor) for tensor in (self.words, self.scales))
        self._weight = (self.words, dtype_code(dtype), len(experts), self.outputs, self.inputs)
        sizes = (self.words.shape[2], self.scales.shape[2], dtype_code(code.flat_dtype))
        offsets = (None, self.zeros) if code.has_mins else (self.zeros, None)
        self._coding = (
            _kind_of(code),
            *sizes,
            code.table_on(device),
            self.groups,
            self.order,
            self.scales,
            *offsets,
        )
