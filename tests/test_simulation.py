"""A simulated rank's counts are those that can be worked out by hand, and the largest jobs fit in it."""

import json
import sys
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import zoo
from benchmarks import plans
from benchmarks.simulation import Step, simulate
from benchmarks.simulation.operations import Operations
from benchmarks.simulation.tensors import simulated_tensors
from parallel.mesh import PIPELINES

WIDTH = 64
INNER = 96
VOCABULARY = 128
TOKENS = 256
DENSE = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
    "max_position_embeddings": 2**16,
}
LAYER_WEIGHTS = 4 * WIDTH * WIDTH + 3 * WIDTH * INNER + 2 * WIDTH
TABLE_WEIGHTS = VOCABULARY * WIDTH
HIDDEN_BYTES = TOKENS * WIDTH * 2


def dense(rank, step, **options):
    return simulate("llama", rank, step, config=DENSE, dtype="bfloat16", **options)


def test_a_storage_counts_once_for_as_long_as_anything_keeps_it():
    operations = Operations(communicate=None)
    gpu = operations.gpu
    with simulated_tensors(operations):
        x = torch.empty(2**20, 2**20, device="cuda", requires_grad=True)
        size = 4 * 2**40
        row = x.exp()[0]  # the view and the graph both keep the result
        assert row.is_cuda and gpu.live_bytes == 2 * size
        total = row.sum()
        del row
        assert gpu.live_bytes == 2 * size + 4
        del total
        on_host = x.detach().cpu()
        x.untyped_storage().resize_(0)
        assert on_host.is_cpu and operations.host.live_bytes == size
        assert (gpu.live_bytes, gpu.peak_bytes) == (0, 2 * size + 4)


def test_indices_keep_their_values_and_those_of_real_data_are_refused():
    with simulated_tensors(Operations(communicate=None)):
        targets = torch.tensor([3, -1, 5], device="cuda")
        targets[1:].neg_()
        assert (targets > 0).nonzero().tolist() == [[0], [1]]
        states = torch.ones(3, 7, device="cuda")
        assert states[targets > 0].shape == (2, 7)
        with pytest.raises(NotImplementedError, match="only a real run"):
            states.argmax(1).tolist()


def test_a_stage_holds_and_sends_what_its_sizes_say():
    microbatches = 3
    rank = dense(0, Step(TOKENS, microbatches), pp=2, dp=2, layers=[1, 1])
    kept_weights = (LAYER_WEIGHTS + TABLE_WEIGHTS) // 2
    assert rank.by_kind["weights"] == rank.by_kind["gradients"] == 4 * kept_weights
    assert rank.by_kind["optimizer"] == pytest.approx(8 * kept_weights, abs=100)  # and a count of steps each
    assert sum(rank.by_kind.values()) == rank.peak_bytes
    assert rank.host_bytes == 0
    # A layer is gathered for both passes and the table once, in 16 bits. Gradients are summed in 32.
    gathered_bytes = 2 * (kept_weights + LAYER_WEIGHTS // 2)
    assert rank.sent_bytes == {
        "pp": microbatches * HIDDEN_BYTES,
        "dp": microbatches * (gathered_bytes + 4 * kept_weights),
    }


@pytest.mark.ci
@pytest.mark.slow
def test_offloading_moves_the_moments_and_each_layers_input_to_the_host():
    rank = dense(0, Step(TOKENS), offload=["optimizer", "activations"])
    weights = 2 * LAYER_WEIGHTS + 2 * TABLE_WEIGHTS + WIDTH
    assert rank.host_bytes == pytest.approx(8 * weights + 2 * HIDDEN_BYTES, abs=100)
    assert rank.by_kind["optimizer"] < 100


@pytest.mark.ci
@pytest.mark.slow
def test_a_rank_trades_a_row_with_each_peer_that_has_one_of_a_tokens_experts():
    config = DENSE | {"num_hidden_layers": 1, "num_local_experts": 4, "num_experts_per_tok": 2}
    rank = simulate("mixtral", 1, Step(6 * TOKENS), config=config, dtype="bfloat16", dp=2, expert_parallel=2)
    # One of the six pairs of experts lies wholly here. Rows go out and back in both passes.
    row_bytes = 4 * 5 * HIDDEN_BYTES
    assert row_bytes < rank.sent_bytes["ep"] < 1.1 * row_bytes  # the choices and their weights go too


@pytest.mark.ci
@pytest.mark.slow
def test_a_step_makes_no_python_call_for_each_token():
    def count_calls(tokens):
        calls = 0

        def count(*_):
            nonlocal calls
            calls += 1

        sys.setprofile(count)
        try:
            dense(0, Step(tokens), cp=2, dp=2)
        finally:
            sys.setprofile(None)
        return calls

    dense(0, Step(TOKENS), cp=2, dp=2)  # which imports all that is needed
    short = count_calls(2**11)
    assert count_calls(2**16) - short < 2**16 * 4


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_full_pipeline_takes_no_more_memory_for_more_micro_batches(pipeline):
    """So the benchmark need not simulate a step of the planned length."""
    options = {"config": DENSE | {"num_hidden_layers": 6}, "pp": 3, "dp": 2, "pipeline": pipeline}
    step = plans.full_step(zoo.plan("llama", trainable=True, microbatch_tokens=TOKENS, **options))
    longer_step = replace(step, microbatches=18)
    for rank in range(3):
        peaks = [simulate("llama", rank, each, **options).peak_bytes for each in (step, longer_step)]
        assert peaks[0] == pytest.approx(peaks[1], rel=0.01)


@pytest.mark.slow
def test_deepseek_v3_fits_512_gpus_as_planned(tmp_path):
    case = plans.LARGE["deepseek-512"]
    keywords, _ = plans.recommendation(case, tmp_path)
    rows, _ = plans.large_results(case.title, tmp_path, keywords)
    assert len(rows) >= 3
    assert [row for row in rows if not row.verdict.endswith("met")] == []


@pytest.mark.slow
def test_the_benchmark_of_plans_runs(tmp_path):
    file = tmp_path / "results.json"
    plans.main(["--quick", "--cases", "small", "qwen", "--json", str(file)])
    found = json.loads(file.read_text())["rows"]
    assert {row["against"] for row in found} >= {"measured", "simulated", "a GPU"}
    assert all(row["ratio"] > 0 for row in found)
