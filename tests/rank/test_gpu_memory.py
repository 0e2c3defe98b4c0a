"""A GPU's memory, and which GPU a model takes, on the stand-in."""

import gc
import json

import pytest
import torch

import zoo
from tests.support import on_gpus
from tests.support.command import run_zoo
from tests.support.families import tiny
from tests.support.sizes import LLAMA_8B
from tests.support.tiny import random_prompts
from zoo.core.batch import PAGE

GB = 10**9
GREEDY = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}
# So long that the cache could use more than a GPU has.
LONG = {"max_position_embeddings": 2**17, "num_hidden_layers": 1}

pytestmark = pytest.mark.filterwarnings("ignore:.*random")


def load_long(stand_in, *layout, **options):
    return stand_in.load("llama", *layout, **{"config": LONG, "cache_bytes": None} | options)


def cached_tokens(model):
    model.generate([[1]], max_tokens=1)
    return model._client.call(on_gpus.cache_pages) * PAGE


@pytest.fixture
def small_gpu(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in.machine, "memory", 2 * GB)
    return stand_in.machine


@pytest.mark.parametrize("trainable", [False, True])
def test_a_load_gets_the_cache_that_was_planned(stand_in, small_gpu, trainable):
    plan = zoo.plan("llama", config=LONG, trainable=trainable)
    model = load_long(stand_in, trainable=trainable)
    assert cached_tokens(model) == pytest.approx(plan.cache_tokens(small_gpu.memory), abs=2 * PAGE)
    working = plan.ranks[0].working
    assert min(working.activations, working.graphs, working.sampler) > 0
    assert torch.cuda.mem_get_info()[0] > working.total + plan.ranks[0].state_bytes


def test_two_models_never_count_on_the_same_memory(stand_in, small_gpu):
    first, second = (load_long(stand_in, max_length=4096) for _ in range(2))
    alone = cached_tokens(first)
    assert 4096 <= cached_tokens(second) < alone / 4
    first.close()
    second.release_cache()
    assert cached_tokens(second) >= alone


def test_a_cache_with_no_room_is_refused_until_there_is_some(stand_in, small_gpu):
    model = load_long(stand_in)
    hog = torch.empty(torch.cuda.mem_get_info()[0] - 10**6, dtype=torch.uint8, device="cuda")
    with pytest.raises(ValueError, match=r"cache needs .* release_cache"):
        cached_tokens(model)
    del hog
    assert cached_tokens(model) >= model.max_length


def test_ranks_that_share_a_gpu_divide_it(stand_in):
    own, shared = (load_long(stand_in, 2, shared=shared) for shared in (False, True))
    assert shared._generator.requests.limits.pages < own._generator.requests.limits.pages / 2


@pytest.mark.parametrize("closed", [False, True], ids=["dropped", "closed"])
def test_a_model_gives_all_its_memory_back_with_no_collection(stand_in, closed):
    model = zoo.load(tiny("llama").folder, trainable=True)
    optimizer = model.optimizer()
    model.forward_backward([{"input_ids": [1, 2], "labels": [1, 2]}])
    optimizer.step()
    model.generate([[1]], **GREEDY)
    assert torch.cuda.memory_allocated() > 10**7
    gc.disable()
    try:
        if closed:
            model.close()
        else:
            del model, optimizer
        assert torch.cuda.memory_reserved() < 1000  # rotary's frequencies belong to the blueprint
    finally:
        gc.enable()


def test_a_lone_rank_takes_the_current_gpu_and_leaves_it_current(stand_in):
    with torch.cuda.device(2):
        current, named = (
            stand_in.load(tiny("gpt2").folder),
            stand_in.load(tiny("gpt2").folder, device="cuda:3"),
        )
        assert torch.cuda.current_device() == 2
    for model, gpu in (current, "cuda:2"), (named, "cuda:3"):
        assert model._client.call(on_gpus.devices) == [gpu]
        assert model.submit([1], **GREEDY).result().token_ids == tiny("gpt2").greedy([1], 5)
    assert torch.cuda.current_device() == torch.cuda.memory_allocated(0) == 0


def test_workers_refuse_too_few_gpus(stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_VISIBLE_DEVICES", "5")
    with pytest.raises(ValueError, match="needs 2 GPUs on this host, which has 1"):
        zoo.load(tiny("llama").folder, 2, _workers=stand_in.workers)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [(1, 1, 1), (2, 1, 1), (1, 1, 2), (1, 2, 2)])
def test_training_peaks_within_its_plan_and_near_it(stand_in, layout):
    """Two calls accumulate, each of full micro-batches. Only the libraries are left out."""
    config = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 512}
    options = {"config": config, "dtype": "bfloat16", "trainable": True}
    plan = zoo.plan("llama", *layout[:2], dp=layout[2], **options)
    model = stand_in.load("llama", *layout, **options)
    optimizer, count = model.optimizer(), 32 * layout[1] * layout[2]
    samples = [{"input_ids": ids, "labels": ids} for ids in random_prompts(*[128] * count)]
    model.forward_backward(samples[:1])
    optimizer.step()
    model.logprobs([[1, 2]])
    model._client.call(on_gpus.start_peak)
    for _ in range(2):
        model.forward_backward(samples)
    for rank, (_, peak) in zip(plan.ranks, model._client.call(on_gpus.gpu_bytes), strict=True):
        working = rank.working
        planned = (
            rank.held_bytes + rank.copy_bytes + working.gathered + working.accumulation + working.activations
        )
        assert planned / 2 < peak <= planned


def planned(tmp_path, config, *arguments):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return json.loads(run_zoo("plan", tmp_path, *arguments, "--json")[1])


def test_nccl_the_graphs_and_the_sampler_come_before_the_cache(tmp_path):
    (layout,) = planned(tmp_path, LLAMA_8B, "--tp", 2)["layouts"]
    working = layout["ranks"][0]["working"]
    logits = 256 * 128256 * 4
    assert working["nccl"] > 0 and working["graphs"] > 4 * logits and working["sampler"] > 4 * logits
    cache = layout["at_work"]["cache_tokens"] * layout["ranks"][0]["token_bytes"]
    assert 55 * GB < cache < layout["ranks"][0]["free_bytes"] - sum(working.values())
