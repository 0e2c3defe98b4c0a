"""Vector kernels in C, built on first use for the instructions that this processor has."""

import warnings
from collections.abc import Sequence
from functools import cache

from parallel.native import BuildError
from zoo.kernels.cpu.kernels import CpuKernels
from zoo.kernels.cpu.library import chosen_level, levels_up_to
from zoo.kernels.interface import Kernels


def cpu_kernels(exact: bool = False, among: Sequence[str] | None = None) -> Kernels:
    """The best C kernels that build and agree with the portable ones, or else the plain torch ones.

    `among` has the levels to choose from, the best last. By default those are all that the user allows.
    """
    # The check imports the quantised matrices, which import this folder.
    from zoo.kernels.cpu.checking import disagreement

    faults = []
    for level in reversed(among or levels_up_to(chosen_level())):
        try:
            kernels = CpuKernels(level, exact)
            fault = "" if level == "portable" else disagreement(kernels)
        except BuildError as error:
            faults.append(str(error))
            continue
        if not fault:
            if faults:
                _warn_once(f"zoo runs on its {level} kernels, which are slower, because {faults[0]}")
            return kernels
        faults.append(f"the {level} kernels disagree with the portable ones in {fault}")
    if exact:
        raise ValueError(f"exact=True needs the CPU kernels, and so a C compiler: {faults[-1]}")
    advice = "zoo runs on plain torch, several times slower; its CPU kernels need a C compiler with OpenMP"
    _warn_once(f"{advice} ({faults[-1]})")
    return Kernels()


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)
