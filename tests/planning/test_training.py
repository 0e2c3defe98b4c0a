"""What a plan says of a training step."""

from math import ceil

import pytest

import zoo
from tests.support.families import tiny
from tests.support.sizes import LLAMA_8B, SMALL_MIXTRAL

LLAMA = LLAMA_8B | {"num_hidden_layers": 4}


def plan(arch="llama", config=LLAMA, **options):
    return zoo.plan(arch, config=config, trainable=True, **{"device": "cuda"} | options)


def first_rank(*arguments, **options):
    return plan(*arguments, **options).ranks[0]


@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 64},
        {"tp": 8, "dp": 64, "expert_parallel": True},
        {"tp": 2, "cp": 2, "dp": 12, "expert_parallel": 4},
    ],
    ids=str,
)
def test_state_is_divided_among_all_copies_however_few_the_experts(layout):
    whole = first_rank("mixtral", SMALL_MIXTRAL)
    ranks = plan("mixtral", SMALL_MIXTRAL, **layout).ranks
    assert whole.state_bytes <= sum(rank.state_bytes for rank in ranks) < 1.1 * whole.state_bytes
    assert max(rank.state_bytes for rank in ranks) < 1.1 * whole.state_bytes / len(ranks)


def test_each_rank_has_its_range_of_experts_and_their_bytes():
    ranks = plan("mixtral", SMALL_MIXTRAL, cp=3, pp=2, dp=2, expert_parallel=3).ranks
    assert [rank.experts for rank in ranks] == 4 * [range(3), range(3, 6), range(6, 8)]
    expert_bytes = 2 * 3 * SMALL_MIXTRAL["hidden_size"] * SMALL_MIXTRAL["intermediate_size"]
    assert ranks[1].copy_bytes - ranks[2].copy_bytes == len(ranks[1].layers) * expert_bytes
    assert first_rank("mixtral", SMALL_MIXTRAL, tp=2).experts == range(8) and not first_rank().experts


@pytest.mark.parametrize("layout", [{"tp": 2}, {"cp": 3}, {"tp": 2, "cp": 3}], ids=str)
def test_tp_and_cp_divide_the_checkpointed_inputs_which_offloading_moves_to_the_host(layout):
    options = {"config": LLAMA_8B, "microbatch_tokens": 100_000, **layout}
    kept = plan(activation_checkpointing=True, **options)
    tokens = ceil(ceil(100_000 / kept.cp) / kept.tp)
    offloaded = first_rank(offload=["activations"], **options)
    assert offloaded.host_bytes == 32 * tokens * 4096 * 2
    assert (
        0.9 * offloaded.host_bytes < kept.ranks[0].total_bytes - offloaded.total_bytes <= offloaded.host_bytes
    )
    assert kept.ranks[0].total_bytes < first_rank(**options).total_bytes


def test_an_offloaded_optimizer_leaves_a_gpu_its_gradients_and_changes_nothing_on_a_cpu():
    usual, offloaded = first_rank(), first_rank(offload="optimizer")
    assert (offloaded.state_bytes, offloaded.host_bytes) == (usual.weight_bytes, 2 * usual.weight_bytes)
    assert first_rank(device="cpu", offload="optimizer") == first_rank(device="cpu")


def test_a_stage_of_replicas_gathers_no_more_for_having_more_layers():
    few, many = (first_rank(config=LLAMA_8B, pp=2, dp=8, layers=[count, 32 - count]) for count in (4, 28))
    assert few.working.gathered == many.working.gathered < many.copy_bytes / 2


def test_a_short_step_holds_fewer_microbatches_and_leaves_stages_idle():
    full, short = (plan(config=LLAMA_8B, pp=4, batch_tokens=count * 4096) for count in (64, 1))
    assert short.ranks[0].step.activations < full.ranks[0].step.activations / 3
    assert short.time.idle == pytest.approx(3 / 4 * short.time.total)
    assert full.time.idle < full.time.total / 6


def test_traffic_is_slower_where_it_crosses_between_hosts():
    near, far = (plan(tp=4, gpus_per_host=size) for size in (4, 2))
    assert near.time.arithmetic == far.time.arithmetic and far.time.traffic > 2 * near.time.traffic
    assert far.tp_spans_hosts and not near.tp_spans_hosts


def test_the_cut_counts_only_the_experts_that_a_token_chooses():
    config = {"num_hidden_layers": 6, "mlp_only_layers": [0, 1], "num_experts": 32, "vocab_size": 64}
    config |= {"num_experts_per_tok": 2, "moe_intermediate_size": 512, "intermediate_size": 1024}
    assert plan("qwen3_moe", config, pp=2).layers == [3, 3]


def test_a_model_without_room_for_its_copy_trains_and_refuses_to_generate(load):
    folder = tiny("llama").folder
    (rank,) = zoo.plan(folder, trainable=True, device="cpu").ranks
    assert rank.total_bytes == rank.weight_bytes + rank.state_bytes + rank.step.total
    options = {"trainable": True, "memory": rank.held_bytes + rank.copy_bytes - 1}
    model = load(folder, **options)
    samples = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    for call in model.logprobs, model.generate:
        with pytest.raises(ValueError, match="rank 0 needs a copy of its weights"):
            call([[1, 2]])
    assert model.forward_backward(samples) == pytest.approx(model.evaluate(samples))
    with pytest.raises(ValueError, match="tp=1, pp=1 needs"):
        load(folder, cache_bytes=1, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"microbatch_tokens": 512}, "microbatch_tokens is for training"),
        ({"activation_checkpointing": True}, "activation_checkpointing is for training"),
        ({"trainable": True, "microbatch_tokens": 0}, "microbatch_tokens must be"),
        ({"trainable": True, "batch_tokens": 100}, "batch_tokens=100 is less than microbatch_tokens=4096"),
        ({"gpus_per_host": 1.5}, "gpus_per_host must be"),
    ],
)
def test_a_step_that_makes_no_sense_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        zoo.plan("llama", config=LLAMA, **options)
