"""Each rank's cache is sized for that rank's own layers and memory."""

import pytest

import zoo
from tests.support import on_ranks
from tests.support.checks import PROMPTS, check
from tests.support.families import tiny
from zoo.core.batch import PAGE

MB = 10**6
# So long that the cache could use any memory that it is given.
LONG = {"max_position_embeddings": 2**22, "num_hidden_layers": 4}

pytestmark = pytest.mark.filterwarnings("ignore:.*random", "ignore:the draft .* is too large")


def cache_sizes(model):
    return model._client.call(on_ranks.cache_sizes)


def test_each_rank_keeps_within_its_own_cache_bytes(load):
    sizes = cache_sizes(load("llama", 1, 2, config=LONG, layers=[1, 3], cache_bytes=[MB, 3 * MB]))
    assert sizes == pytest.approx([MB, 3 * MB], rel=0.05)
    assert sizes[0] <= MB and sizes[1] <= 3 * MB


def test_a_stage_without_layers_has_no_cache_and_limits_none(load):
    model = load(tiny("llama").folder, 1, 2, layers=[0, 3], cache_bytes=[1, MB])
    assert cache_sizes(model) == [0, pytest.approx(MB, rel=0.05)]
    check(model, tiny("llama"))


@pytest.mark.parametrize("tight_rank", [0, 1])
def test_the_default_cache_stays_within_what_a_ranks_memory_leaves(load, tight_rank):
    options = {"config": LONG, "layers": [1, 3], "device": "cpu"}
    memory = [10**12] * 2
    memory[tight_rank] = zoo.plan("llama", 1, 2, **options).ranks[tight_rank].needed_bytes + 200 * MB
    sizes = cache_sizes(load("llama", 1, 2, memory=memory, **options))
    assert 170 * MB < sizes[tight_rank] <= 200 * MB


def test_a_rank_with_no_room_for_working_memory_still_generates(load):
    folder = tiny("llama").folder
    held_bytes = zoo.plan(folder, device="cpu").ranks[0].held_bytes
    model = load(folder, memory=held_bytes + 80_000)
    assert 0 < cache_sizes(model)[0] <= 40_000
    check(model, tiny("llama"), PROMPTS[1:])


def test_a_draft_models_cache_counts_against_the_memory_too(load):
    folder = tiny("llama").folder
    options = {"draft": folder, "device": "cpu"}
    memory = zoo.plan(folder, **options).ranks[0].needed_bytes + 2 * MB
    model = load(folder, memory=memory, **options)
    draft_bytes = model._client.call(lambda runtime: runtime.engine.runner.drafter.runner.cache_bytes)
    assert draft_bytes > 0 and MB < cache_sizes(model)[0] + draft_bytes <= 2 * MB
    check(model, tiny("llama"), PROMPTS[1:2])


def test_a_small_replica_limits_requests_but_not_the_other_replicas_cache(load):
    model = load("llama", dp=2, config=LONG, cache_bytes=[8 * MB, MB])
    assert cache_sizes(model) == pytest.approx([8 * MB, MB], rel=0.05)
    too_long = 2 * MB // zoo.plan("llama", config=LONG).ranks[0].token_bytes + PAGE
    with pytest.raises(ValueError, match="more cache_bytes"):
        model.generate([[1]], max_tokens=too_long)


@pytest.mark.parametrize(("hosts", "expected"), [((0, 0), [25, 75]), ((0, 1), [100 / 3, 100])])
def test_cpu_ranks_divide_half_of_their_own_hosts_memory_by_their_layers(load, hosts, expected):
    model = load("llama", 1, 2, config=LONG, layers=[1, 3])
    sizes = model._client.call(on_ranks.cache_sizes_on, hosts, 200 * MB)
    assert sizes == pytest.approx([size * MB for size in expected], rel=0.01)


@pytest.mark.slow
def test_stages_that_share_a_gpu_divide_it_by_their_layers(stand_in):
    even, uneven = (
        cache_sizes(stand_in.load("llama", 1, 2, shared=True, config=LONG, layers=layers, cache_bytes=None))
        for layers in ([2, 2], [1, 3])
    )
    assert sum(uneven) == pytest.approx(sum(even), rel=0.05)
