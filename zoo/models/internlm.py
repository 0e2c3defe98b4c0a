"""Llama with biases in attention, and a spelling of its own for rotary."""

from collections.abc import Mapping
from typing import Any

from zoo.core.config import Config
from zoo.models.llama import Llama
from zoo.models.registry import register


@register("InternLMForCausalLM", model_type="internlm")
class InternLM(Llama):
    defaults = {"vocab_size": 103168}

    @classmethod
    def complete(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        config = Config(fields)
        spelt: dict[str, Any] = {"attention_bias": config.flag("bias", True)}
        if config.get("rotary") or not fields.keys() & {"rope_theta", "rope_scaling", "rope_parameters"}:
            rotary = config.section("rotary")
            rope: dict[str, Any] = {"rope_theta": rotary.number("base", config.get("rope_theta", 10000))}
            if (kind := rotary.text("type", "dynamic")) != "origin":
                rope |= {"rope_type": kind, "factor": rotary.number("scaling_factor", 1)}
            spelt["rope_parameters"] = rope
        return super().complete({**fields, **spelt})
