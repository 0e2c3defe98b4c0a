"""Mistral whose queries grow in steps with their position."""

from functools import cached_property

from torch import Tensor

from zoo.blocks import Rotary
from zoo.core.batch import Batch
from zoo.core.config import Config
from zoo.models.mistral import Mistral
from zoo.models.registry import register

BETA = "llama_4_scaling_beta"


class SteppedRotary(Rotary):
    """Also multiplies a query by `1 + beta * ln(1 + the original lengths that lie before it)`."""

    def __init__(self, config: Config, head_size: int) -> None:
        config.refuse("use_logn_attn")
        rope = config.section("rope_parameters")
        self.beta = rope.number(BETA, 0)
        plain = Config(config.fields | {"rope_parameters": rope.fields | {BETA: None}})
        plain.reads = config.reads
        super().__init__(plain, head_size)

    def query_gains(self, batch: Batch) -> Tensor | None:
        if not self.beta:
            return None
        steps = (batch.positions // self.frequencies.original_length).float()
        return (1 + self.beta * steps.log1p())[:, None, None]


@register("Ministral3ForCausalLM", model_type="ministral3")
class Ministral3(Mistral):
    @cached_property
    def rotary(self) -> Rotary:
        return SteppedRotary(self.config, self.heads.size)
