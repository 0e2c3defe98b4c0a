"""Llama with a sliding window, in every layer or in those that `layer_types` marks."""

from zoo.models.llama import Llama
from zoo.models.registry import register


@register("MistralForCausalLM", model_type="mistral")
class Mistral(Llama):
    windowed = True


@register("MinistralForCausalLM", model_type="ministral")
class Ministral(Mistral):
    """Mistral under the name that transformers gives it when only some layers have a window."""
