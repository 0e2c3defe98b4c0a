"""What the host hands to every block that it builds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from torch import nn

from parallel.communicator import Communicator
from parallel.placement import Site
from zoo.core.adapters import AdapterChoice
from zoo.kernels.attention import AttentionSpec
from zoo.kernels.interface import Kernels


@dataclass(frozen=True, kw_only=True)
class Scope(Site):
    """Where a block is built, and the choices of its host, which is zoo's engine or another such as vLLM.

    `attend(at, spec)` builds the host's attention: a module that is called with `(q, k, v, batch)`.
    """

    kernels: Kernels
    attend: Callable[["Scope", AttentionSpec], nn.Module]
    layer: int | None = None  # the global index of the layer being built
    ep: Communicator = field(default_factory=Communicator)  # the ranks that divide the experts, as whole ones
    adapters: AdapterChoice = field(default_factory=AdapterChoice)
    shares_keys: str | None = None
    reads_keys: str | None = None

    def sharing_keys(self, name: str) -> Self:
        """This scope, for an attention whose keys and values later ones read under `name`."""
        return replace(self, shares_keys=name)

    def reading_keys(self, name: str) -> Self:
        """This scope, for an attention that has queries only, and attends to the keys shared as `name`."""
        return replace(self, reads_keys=name)
