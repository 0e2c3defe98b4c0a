"""What the options `adapter=` and `lora=` of a load ask for."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from loaders.errors import CheckpointError
from loaders.formats.peft import CONFIG, Adapter
from zoo.checkpoint.address import name_as_text
from zoo.core.load_options import Name


@dataclass(frozen=True)
class AdapterOptions:
    """`adapter` names an adapter to merge, or is False to leave out the one beside the model.

    `lora` is a LoRA to keep apart from the base weights: the folder of a saved one, or a new one's settings.
    """

    adapter: Name | Literal[False] | None
    lora: Any

    @property
    def resumes_lora(self) -> bool:
        """Whether `lora=` names a saved adapter."""
        return isinstance(self.lora, str | os.PathLike)

    def name_to_locate(self, model_name: str) -> str | Literal[False] | None:
        """The adapter's name for `locate`. None stands for any adapter that `model_name` itself leads to."""
        if not self.resumes_lora:
            return False if self.adapter is False else name_as_text("adapter", self.adapter)
        if self.adapter:
            raise ValueError("give a folder as adapter= or as lora=, not as both")
        lora_name = os.fspath(self.lora)
        if lora_name == model_name:
            return None  # the load's revision and subfolder then apply to the adapter
        return lora_name

    def require_found(self, located_adapter: Adapter | None) -> None:
        if self.resumes_lora and located_adapter is None:
            raise CheckpointError(f"{self.lora} has no {CONFIG}")
