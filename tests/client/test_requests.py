"""Requests that share one standing engine."""

import asyncio
import copy
import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch
from safetensors.torch import load_file

import zoo
from tests.support.on_ranks import engine_holdings, plan_ahead
from tests.support.tiny import Tiny, assert_close, random_prompts, randomize
from tests.support.worded import ENDLESS, SPECIAL, worded

PROMPTS = random_prompts(5, 40, 1, 17, vocabulary=SPECIAL)
LAYOUTS = [{}, {"tp": 2, "pp": 2}, {"dp": 2}]


def started(model, prompt, tokens=1, **options):
    """A request that never ends by itself, once it has that many tokens."""
    request = model.submit(prompt, max_tokens=ENDLESS, **options)
    wait_for_tokens(request, tokens)
    return request


def wait_for_tokens(request, more):
    wanted = None
    for delta in request:
        wanted = more if wanted is None else wanted - len(delta.token_ids)
        if wanted <= 0:
            return


def assert_idle(model):
    model.generate([[1]], max_tokens=1)  # an abort reaches the ranks with their next step
    assert not any(model._client.call(engine_holdings))
    assert (model.stats()["running"], model.stats()["waiting"]) == (0, 0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_request_gives_what_generate_gives_however_it_is_read(load, layout):
    model, options = load(worded().folder, **layout), {"max_tokens": 12, "temperature": 0.8}
    expected = model.generate(PROMPTS, seed=[0, 1, 2, 3], **options)
    requests = [model.submit(prompt, seed=seed, **options) for seed, prompt in enumerate(PROMPTS)]

    async def read():
        return [delta async for delta in requests[0]], await requests[1]

    deltas, awaited = asyncio.run(read())
    assert awaited.token_ids == expected[1].token_ids
    for some in deltas, list(requests[0]):
        assert "".join(delta.text for delta in some) == expected[0].text
        assert [token for delta in some for token in delta.token_ids] == expected[0].token_ids
        assert [value for delta in some for value in delta.logprobs] == requests[0].result().logprobs
    for request, output, prompt in zip(requests, expected, PROMPTS, strict=True):
        result = request.result()
        assert (result.text, result.prompt_token_ids, result.weight_versions) == (
            output.text,
            prompt,
            [0] * 12,
        )
        assert request.done() and not request.abort()
    stats = model.stats()
    assert stats["generated_tokens"] == 96 and stats["running"] == stats["waiting"] == 0
    assert stats["computed_tokens"] + stats["cached_tokens"] == 2 * (63 + 4 * 11)
    assert model.tokenizer.decode([7]) == "7"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_short_requests_pass_a_long_one_which_then_gives_its_tokens_so_far(load, layout):
    model = load(worded().folder, **layout)
    long = started(model, PROMPTS[0], 4)
    with pytest.raises(TimeoutError):
        long.result(timeout=0.01)
    with pytest.raises(ValueError, match="temperature"):
        model.submit(PROMPTS[1], temperature=-1)
    assert model.generate([PROMPTS[1]], max_tokens=5)[0].token_ids == worded().greedy(PROMPTS[1], 5)
    assert model.submit(PROMPTS[2], max_tokens=5).result().token_ids == worded().greedy(PROMPTS[2], 5)
    assert not long.done() and long.abort()
    assert long.result().finish_reason == "abort"
    assert long.result().token_ids[:4] == worded().greedy(PROMPTS[0], 4)
    assert_idle(model)


def test_interleaved_streams_compute_each_token_once(load):
    model = load(worded().folder)
    pairs = list(zip(*(model.stream(prompt, max_tokens=30) for prompt in PROMPTS[:2]), strict=False))
    assert len(pairs) >= 20
    assert model.stats()["computed_tokens"] <= 5 + 40 + 2 * 29


def test_requests_that_wait_together_share_their_steps(load):
    model = load(worded().folder)
    with model._client.turn():
        requests = [model.submit(prompt, max_tokens=10) for prompt in PROMPTS]
        assert model.stats()["waiting"] == 4
    assert [len(request.result().token_ids) for request in requests] == [10] * 4
    assert model.stats()["steps"] <= 14


def test_cancelling_the_task_that_waits_aborts_the_request(load):
    model = load(worded().folder)
    awaited, iterated = started(model, PROMPTS[0]), started(model, PROMPTS[1])

    async def iterate():
        async for _ in iterated:
            pass

    async def cancel():
        for waiting in awaited, iterate():
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waiting, 0.02)

    asyncio.run(cancel())
    assert awaited.result(0).finish_reason == iterated.result(0).finish_reason == "abort"
    assert_idle(model)


def test_the_queue_refuses_what_is_past_its_limit_and_closing_fails_the_rest(load):
    model = load(worded().folder, max_requests=2, max_sequences=1)
    first, second = started(model, PROMPTS[0]), model.submit(PROMPTS[1], max_tokens=ENDLESS)
    with pytest.raises(zoo.QueueFull, match="max_requests"):
        model.submit(PROMPTS[2])
    assert (model.stats()["running"], model.stats()["waiting"]) == (1, 1)
    first.abort()
    third = model.submit(PROMPTS[2])
    model.close()
    for request in second, third:
        with pytest.raises(RuntimeError, match="closed"):
            request.result(0)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_request_whose_logits_are_not_finite_fails_alone_and_spoils_no_page(load, kernels):
    model, name = load(worded().folder, kernels=kernels), "model.embed_tokens.weight"
    expected = [worded().greedy(prompt, 5) for prompt in PROMPTS]
    unused = min(set(range(100)).difference(*PROMPTS, *expected))
    model.update_weights({name: model.get_weight(name).index_fill(0, torch.tensor(unused), torch.nan)})
    with model._client.turn():
        good, bad = (model.submit(prompt, max_tokens=5) for prompt in (PROMPTS[0], [unused] * 15))
    with pytest.raises(RuntimeError, match="not finite"):
        list(bad)
    assert good.result().token_ids == expected[0]
    assert [output.token_ids for output in model.generate(PROMPTS, max_tokens=5)] == expected


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "pp": 2}])
def test_each_token_comes_from_the_weights_of_its_version(load, tmp_path, layout):
    model = load(worded().folder, trainable=True, **layout)
    versions = [worded(), *(Tiny(None, randomize(copy.deepcopy(worded().model), seed=1)) for _ in range(2))]
    optimizer, request = model.optimizer(torch.optim.SGD, lr=0.5), started(model, PROMPTS[1], 3)
    model.update_weights(versions[1].model.state_dict())
    wait_for_tokens(request, 3)
    fresh = model.generate([PROMPTS[1]], max_tokens=3)[0]
    assert (fresh.token_ids, fresh.weight_versions) == (versions[1].greedy(PROMPTS[1], 3), [1] * 3)
    model.forward_backward([{"input_ids": PROMPTS[1], "labels": PROMPTS[1]}])
    optimizer.step()
    model.save(tmp_path)
    versions[2].model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    wait_for_tokens(request, 3)
    request.abort()
    output = request.result()
    assert output.weight_versions == sorted(output.weight_versions) and set(output.weight_versions) == {
        0,
        1,
        2,
    }
    ids, rows = PROMPTS[1] + output.token_ids, torch.arange(len(output.token_ids))
    logprobs = torch.stack([version.logits(ids)[39:-1].log_softmax(-1) for version in versions])
    assert_close(torch.tensor(output.logprobs), logprobs[output.weight_versions, rows, output.token_ids])


@pytest.mark.parametrize("tp", [1, 2])
def test_planning_a_step_before_the_last_has_ended_changes_nothing(load, tp):
    usual, ahead = load(worded().folder), load(worded().folder, tp, max_sequences=3)
    ahead._client.call(plan_ahead)
    for options in {}, {"temperature": 0.9, "seed": 1, "repetition_penalty": 1.3}, {"stop": list(range(20))}:
        found, expected = (model.generate(PROMPTS, max_tokens=35, n=2, **options) for model in (ahead, usual))
        assert [output.token_ids for output in found] == [output.token_ids for output in expected]
    assert_idle(ahead)


def test_a_dead_rank_fails_every_waiting_request():
    with zoo.load(worded().folder, 2, device="cpu", max_sequences=1) as model:
        requests = [started(model, PROMPTS[0]), model.submit(PROMPTS[1])]
        os.kill(model.pids[1], signal.SIGKILL)
        deadline = time.monotonic() + 10
        for request in requests:
            with pytest.raises(RuntimeError, match="rank 1"):
                request.result(deadline - time.monotonic())


@pytest.mark.parametrize("tp", [1, 2])
def test_ctrl_c_ends_its_own_call_and_no_other_request(load, tp):
    model = load(worded().folder, tp)
    other = started(model, PROMPTS[0])

    def interrupt():
        while model.stats()["running"] < 2:
            time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            model.generate([PROMPTS[1]], max_tokens=ENDLESS)
    finally:
        signal.signal(signal.SIGINT, usual)
    wait_for_tokens(other, 3)
    assert other.abort() and other.result().token_ids[:3] == worded().greedy(PROMPTS[0], 3)
    assert_idle(model)


def test_a_special_token_given_as_a_stop_text_ends_the_output(load):
    model, options = load(worded().folder), {"max_tokens": 2000, "temperature": 100, "seed": 0}
    output = model.generate([[1]], stop="<end>", **options)[0]
    assert output.finish_reason == "stop" and output.token_ids.index(SPECIAL) == len(output.token_ids) - 1
    with pytest.raises(ValueError, match="special token '<end>'"):
        model.generate([[1]], stop="7 <end>")


def test_a_forked_child_is_told_that_the_ranks_are_not_its_own(load):
    model, fork = load(worded().folder, 2), multiprocessing.get_context("fork")

    def child():
        with pytest.raises(RuntimeError, match="fork"):
            model.generate([[1]])

    process = fork.Process(target=child)
    process.start()
    process.join(30)
    assert process.exitcode == 0
    assert model.generate([PROMPTS[0]], max_tokens=3)[0].token_ids == worded().greedy(PROMPTS[0], 3)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_loss_that_calls_its_own_model_is_refused(load, tp):
    model = load(worded().folder, tp, trainable=True)
    with pytest.raises((ValueError, TypeError), match="loss function"):
        model.forward_backward([{"input_ids": [1, 2]}], loss=lambda out, sample: model.logprobs([[1, 2]]))
    assert model.generate([PROMPTS[0]], max_tokens=3)[0].token_ids == worded().greedy(PROMPTS[0], 3)
