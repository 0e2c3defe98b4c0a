"""The base class of the quantised formats."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from loaders.quantized.layer import Scheme
from loaders.quantized.patterns import Modules, spellings
from loaders.quantized.settings import Settings

_ROUTERS = (".gate", ".router", ".shared_expert_gate")


class Format(ABC):
    """One quant_method. Building it refuses the settings that cannot be honoured."""

    marks: tuple[str, ...]  # a layer is quantised if it has one of these parts
    parts: tuple[str, ...]  # all that such a layer may have, but for its bias and the marks
    stack_parts: Mapping[str, str] = {}  # what each part adds to the name of a stack; the first is its mark
    usual: Scheme
    skipped = Modules()
    activations: str | None = None  # the setting, if any, that asks for quantised activations

    @abstractmethod
    def __init__(self, config: Settings) -> None: ...

    def scheme(self, layer: str) -> Scheme | None:
        """How `layer` is stored, given that it is quantised. A load also tries each of its names alone."""
        return self.scheme_under(spellings(layer))

    def scheme_under(self, names: Sequence[str]) -> Scheme | None:
        """The scheme of a layer that the config may call by any of `names`."""
        return self.usual

    def covers(self, layer: str) -> bool:
        """Whether the format's tools quantise `layer` under this config. A load asks the tensors instead."""
        in_block = re.search(r"\.\d+\.", layer) is not None
        return in_block and not layer.endswith(_ROUTERS) and not self.skipped.hold(spellings(layer))
