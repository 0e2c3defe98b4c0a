"""Requests, limits and checks that the engine's tests share."""

import torch

from tests.support.on_ranks import engine_holdings
from tests.support.tiny import assert_close, random_prompts
from zoo.core.groups import PageGroups
from zoo.core.prompt import Prompt
from zoo.engine.limits import SchedulerLimits
from zoo.engine.request import EngineRequest


def numbered(prompts, max_tokens, calls=None):
    calls = calls or [0] * len(prompts)
    return [
        EngineRequest(number, Prompt(ids), count, noise_name=str(number), call_id=call)
        for number, (ids, count, call) in enumerate(zip(prompts, max_tokens, calls, strict=True))
    ]


def make_limits(windows=(None,), chunk=32, slots=8, snapshots=None, pages=99, **more):
    return SchedulerLimits(PageGroups(tuple(windows)), pages, chunk, slots, snapshots, **more)


PROMPTS = [prompt * 2 for prompt in random_prompts(3, 21, 9)]
FEW_TOKENS = {"logit_bias": dict.fromkeys([4, 5, 6], 4), "temperature": 0.7, "seed": 2, "top_logprobs": 2}
OPTIONS = [
    {},
    {"temperature": 0.8, "seed": 1, "n": 2},
    FEW_TOKENS | {"repetition_penalty": 1.2, "stop": [6, 50]},
]


def assert_same_outputs(model, plain):
    for options in OPTIONS:
        outputs = model.generate(PROMPTS, max_tokens=40, **options)
        expected = plain.generate(PROMPTS, max_tokens=40, **options)
        for output, other in zip(outputs, expected, strict=True):
            assert (output.token_ids, output.finish_reason) == (other.token_ids, other.finish_reason)
            assert_close(torch.tensor(output.logprobs), torch.tensor(other.logprobs))
            assert [*map(list, output.top_logprobs or [])] == [*map(list, other.top_logprobs or [])]
    assert not any(model._client.call(engine_holdings))
