import json
import re
from math import prod

import pytest

import zoo
from parallel.mesh import Layout, Mesh
from parallel.placement import placed_weights
from tests.support.command import run_zoo
from tests.support.families import tiny
from tests.support.on_ranks import holdings
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.kernels.interface import Kernels


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"kernels": "torch"}, {"task": "embed"}])
@pytest.mark.parametrize(
    ("case", "tp", "pp"), [("llama/tied-biased", 2, 2), ("gpt2", 1, 1), ("mixtral", 4, 1)]
)
def test_a_plan_has_the_layers_and_bytes_that_a_load_allocates(load, tmp_path, case, tp, pp, options):
    (tmp_path / "config.json").write_bytes((tiny(case).folder / "config.json").read_bytes())
    planned = zoo.plan(tmp_path, tp, pp, device="cpu", **options).ranks
    assert [(list(rank.layers), rank.weight_bytes) for rank in planned] == load(
        tiny(case).folder, tp, pp, **options
    )._client.call(holdings)


@pytest.mark.parametrize("name", ["mllama", "qwen2_5_vl", "qwen3_moe", "opt", "bert"])
def test_layers_that_are_counted_together_are_alike(name):
    config = {"num_hidden_layers": 5, "mlp_only_layers": [1, 4]} if name == "qwen3_moe" else None
    layout = Layout(2, 2)
    blueprint = Checkpoint(name, config=config, config_only=True).blueprint(layout, "auto", "float32")
    built = [blueprint.build(Mesh.unconnected(layout, rank), Kernels()) for rank in range(4)]
    sizes = [4 * sum(prod(placement.shape) for *_, placement in placed_weights(part)) for part in built]
    planned = zoo.plan(name, 2, 2, config=config, dtype="float32", device="cuda").ranks
    assert [rank.weight_bytes for rank in planned] == sizes


def test_a_layout_that_cannot_fit_is_refused_and_one_that_can_is_named(load):
    folder = tiny("llama").folder
    memory = int(zoo.plan(folder, device="cpu").ranks[0].weight_bytes * 0.8)
    with pytest.raises(ValueError, match="tp=1, pp=1 needs .* would fit") as refusal:
        load(folder, memory=memory)
    tp, pp = map(int, re.search(r"tp=(\d), pp=(\d) would fit", str(refusal.value)).groups())
    assert len(load(folder, tp, pp, memory=memory).pids) == tp * pp > 1


@pytest.mark.filterwarnings("ignore:the draft")
def test_a_draft_must_fit_too(load):
    folder = tiny("llama").folder
    memory = int(zoo.plan(folder, device="cpu").ranks[0].weight_bytes * 1.5)
    assert load(folder, memory=memory).task == "generate"
    with pytest.raises(ValueError, match="tp=1, pp=1 needs"):
        load(folder, memory=memory, draft=folder)


@pytest.mark.parametrize(
    ("options", "flags", "cause"),
    [
        ({"quantize": "int4", "trainable": True}, ["--quantize", "int4", "--train"], "trainable as a whole"),
        ({"expert_parallel": True}, ["--expert-parallel"], "needs experts"),
        ({"tp": 7}, ["--tp", 7], "heads"),
    ],
)
def test_a_plan_refuses_what_a_load_refuses(load, options, flags, cause):
    folder = tiny("llama").folder
    for call in (load, zoo.plan):
        with pytest.raises(ValueError, match=cause):
            call(folder, **options)
    status, _, complaint = run_zoo("plan", folder, *flags)
    assert status == 1 and cause in complaint


def test_the_json_recommends_no_layout_that_only_holds_the_weights():
    folder = tiny("llama").folder
    (rank,) = zoo.plan(folder, device="cuda").ranks
    memory = (rank.held_bytes + rank.needed_bytes) // 2
    found = json.loads(run_zoo("plan", folder, "--memory", f"{memory // 1000}kB", "--json")[1])
    assert (found["recommended"], found["layouts"][0]["at_work"]["fits"]) == (None, False)


def test_a_draft_counts_on_the_rank_that_samples():
    folder = tiny("llama").folder
    plain, drafting = zoo.plan(folder, 2, 2), zoo.plan(folder, 2, 2, draft=folder)
    added = [
        new.weight_bytes - old.weight_bytes for old, new in zip(plain.ranks, drafting.ranks, strict=True)
    ]
    weights = sum(weight.nbytes for weight in tiny("llama").model.parameters())
    assert added == [0, 0, weights, 0]
