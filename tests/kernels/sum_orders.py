"""What decides the order of a compiled kernel's sums, read from Triton's IR for a GPU that is not there.

A thread adds its own values, then the lanes of a warp add theirs, and then the warps. So the order follows
from the layout of what is summed, which Triton chooses anew for each variant. Its interpreter hides that.
"""

import re
from contextlib import suppress
from unittest.mock import patch

from triton.backends.nvidia.compiler import CUDABackend

from tests.kernels.compiling import driver_for

_REDUCTION = re.compile(
    r'"tt\.reduce"\(%[^)]*\) <\{axis = (\d).*\n.*\n.*arith\.addf.*\n.*\n\s*\}\) : \((tensor<.*?>)\) -> '
)
_PRODUCT = re.compile(r"= (?:tt\.dot|ttng\.warp_group_dot) .* : (.*) -> (tensor<.*>)")
_TENSOR_MEMORY_PRODUCT = re.compile(r"ttng\.tc_gen5_mma .*<(\w+xf32, #tmem\d*)")  # on sm_100


class _LaidOut(Exception):
    """Ends a compilation once the layouts are chosen, since the rest takes five times as long."""


def sum_orders(launch, capability):
    """The layout of each sum of floats, and of each product of tiles."""
    ir = _laid_out(launch, capability)
    layouts = dict(re.findall(r"^(#(?!loc)\w+) = (.*)$", ir, re.M))

    def spelled_out(text):
        return re.sub(r"#\w+\b(?!\.)", lambda name: spelled_out(layouts[name[0]]), text)

    ir = re.sub(r" loc\(.*", "", ir)
    sums = [f"axis {axis} of {spelled_out(operand)}" for axis, operand in _REDUCTION.findall(ir)]
    # Within a product, `kWidth` decides which inputs meet in one instruction.
    products = [
        f"product {spelled_out(result)}, {re.findall(r'kWidth = .', operands)}"
        for operands, result in _PRODUCT.findall(ir)
    ]
    products += [f"product {spelled_out(total)}" for total in _TENSOR_MEMORY_PRODUCT.findall(ir)]
    return (*sums, *products)


def _laid_out(launch, capability):
    found = []

    def stop(backend, module, *_):
        found.append(str(module))
        raise _LaidOut

    with driver_for(capability), patch.object(CUDABackend, "make_llir", stop), suppress(_LaidOut):
        found.append(launch.kernel.run(grid=launch.grid, warmup=True, **launch.arguments).asm["ttgir"])
    return found[0]
