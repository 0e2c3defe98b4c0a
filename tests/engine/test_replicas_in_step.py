"""Replicas whose experts serve each other, while their requests come and go at different times."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.blocks.trading_families import serve_in_reverse
from tests.support.draft_layers import with_draft_layers
from tests.support.families import tiny
from tests.support.on_ranks import always_draft, engine_holdings
from tests.support.tiny import assert_close, random_prompts

CI = [pytest.mark.slow, pytest.mark.ci]


@pytest.mark.parametrize(
    "options",
    [
        {"pp": 2, "dp": 2, "expert_parallel": 2, "pipeline": "interleaved"},
        pytest.param({"pp": 2, "cp": 2, "expert_parallel": 2, "draft": "ngram"}, marks=CI),
        pytest.param({"dp": 4, "expert_parallel": 2, "cache_bytes": 150_000}, marks=CI),
    ],
    ids=str,
)
def test_threads_aborts_and_pauses_leave_each_request_as_it_is_alone(load, options):
    reference = tiny("olmoe")
    model = load(reference.folder, chunk_tokens=16, max_length=64, **options)
    model._client.call(always_draft)
    rng = random.Random(0)
    prompts = random_prompts(*(rng.randint(1, 40) for _ in range(9)))
    kinds = ["generate", "abort", "score"] * 3

    def perform(kind, prompt):
        if kind == "score":  # this pauses the engine
            return model.logits([prompt])[0]
        request = model.submit(prompt, max_tokens=2 + len(prompt) % 9, temperature=0, ignore_eos=True)
        if kind == "abort":
            next(iter(request))
            request.abort()
        return request.result()

    lone_output = perform("generate", prompts[0])  # the other replicas are idle throughout
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(perform, kinds, prompts))
    assert lone_output.token_ids == results[0].token_ids
    for kind, prompt, result in zip(kinds, prompts, results, strict=True):
        if kind == "score":
            assert_close(result, reference.logits(prompt))
        else:
            expected = reference.logits(prompt + result.token_ids)[len(prompt) - 1 : -1]
            assert result.token_ids == expected.argmax(-1).tolist()
            assert kind == "abort" or len(result.token_ids) == 2 + len(prompt) % 9
    assert not any(model._client.call(engine_holdings))


@pytest.mark.slow
@pytest.mark.ci
def test_draft_layers_with_experts_draft_beside_an_idle_replica(load, tmp_path):
    with_draft_layers("deepseek_v3", tmp_path)
    model = load(tmp_path, dp=2, expert_parallel=2, draft="mtp")
    model._client.call(always_draft)
    options = {"max_tokens": 20, "temperature": 5, "seed": 0}
    (output,) = model.generate(random_prompts(9), **options)
    assert output.token_ids == load(tmp_path).generate(random_prompts(9), **options)[0].token_ids
    assert model.stats()["accepted_tokens"] > 0


@pytest.mark.slow
def test_ranks_that_reach_different_experts_say_so(load):
    model = load(tiny("olmoe").folder, dp=2, expert_parallel=2)
    model._client.call(serve_in_reverse)
    with pytest.raises(RuntimeError, match="another has reached other experts"):
        model.generate([[1, 2]], max_tokens=1)
