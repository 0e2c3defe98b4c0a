"""Llama under another class name."""

from zoo.models.llama import Llama
from zoo.models.registry import register


@register("XverseForCausalLM", model_type="xverse")
class Xverse(Llama):
    pass
