"""Llama with other defaults. Also Aquila2."""

from zoo.models.llama import Llama
from zoo.models.registry import register


@register("AquilaForCausalLM", "AquilaModel", model_type="aquila")
class Aquila(Llama):
    defaults = {"vocab_size": 100008, "rms_norm_eps": 1e-5}
