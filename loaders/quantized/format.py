"""The base class of the quantised formats."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from loaders.quantized.layer import Scheme
from loaders.quantized.patterns import Modules, spellings
from loaders.quantized.settings import Settings

_ROUTERS = (".gate", ".router", ".shared_expert_gate")


class Format(ABC):
    """One `quant_method`. Building it reads the config, and refuses the settings that cannot be honoured."""

    marker_parts: tuple[str, ...]  # a layer is quantised if it has one of these parts
    other_parts: tuple[str, ...]  # all else that such a layer may have, but for its bias
    # For a stack of experts, what each part adds to the stack's name. The first part is the marker.
    stack_suffixes: Mapping[str, str] = {}
    default_scheme: Scheme
    skipped = Modules()  # the modules that the config leaves unquantised
    activations: str | None = None  # the setting, if any, that asks for quantised activations

    @abstractmethod
    def __init__(self, config: Settings) -> None: ...

    def scheme(self, layer: str) -> Scheme | None:
        """How `layer` is stored, given that it is quantised. A load also tries each of its names alone."""
        return self.scheme_for_names(spellings(layer))

    def scheme_for_names(self, names: Sequence[str]) -> Scheme | None:
        """The scheme of a layer that the config may call by any of `names`."""
        return self.default_scheme

    def covers(self, layer: str) -> bool:
        """Whether the format's tools quantise `layer` under this config. A load asks the tensors instead."""
        is_in_block = re.search(r"\.\d+\.", layer) is not None
        return is_in_block and not layer.endswith(_ROUTERS) and not self.skipped.include(spellings(layer))
