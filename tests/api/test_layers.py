"""`layers=`, and the options that list a value for each rank."""

import re
from unittest import mock

import numpy as np
import pytest
import torch

import zoo
from tests.support.checks import PROMPTS, check, final_states
from tests.support.command import run_zoo
from tests.support.families import tiny
from tests.support.matrix import run
from tests.support.on_ranks import holdings
from tests.support.tiny import assert_close
from tests.training.support import check_training
from zoo.core.sizes import parse_size

CUTS = [
    run("llama/tied-biased", 1, 2, {"layers": [0, 3]}, quick=True),
    run("gpt2", 1, 2, {"layers": (3, 0)}, quick=True),
    run("gemma4_text", 1, 4, {"layers": np.array([0, 1, 4, 0])}, quick=True),
    run("mixtral", 1, 2, {"layers": [0, 2, 1, 0], "pipeline": "zero-bubble"}, quick=True),
    run("llama", 1, 4, {"layers": [0, 1, 1, 1]}, quick=False),  # more stages than layers
    run("llama", 2, 2, {"layers": [np.int64(1), 2]}, quick=False),
    run("llama", 1, 1, {"layers": [1, 2], "pipeline": "interleaved"}, quick=False),
]


@pytest.mark.parametrize(("case", "tp", "pp", "options"), CUTS, ids=str)
@pytest.mark.after_quick
def test_a_listed_cut_generates_scores_embeds_and_trains_as_transformers_does(load, case, tp, pp, options):
    reference = tiny(case)
    model = load(reference.folder, tp, pp, trainable=True, **options)
    assert model.plan == zoo.plan(reference.folder, tp, pp, trainable=True, device="cpu", **options)
    assert model.plan.layers == (list(options["layers"]) if pp > 1 else [3])
    check(model, reference)
    check_training(model, case, microbatch_tokens=14)

    embedder = load(reference.folder, tp, pp, task="embed", **options)
    planned = [(list(rank.layers), rank.weight_bytes) for rank in embedder.plan.ranks]
    assert embedder._client.call(holdings) == planned
    expected = torch.stack([final_states(reference.model, ids)[-1] for ids in PROMPTS])
    assert_close(embedder.embed(PROMPTS), torch.nn.functional.normalize(expected))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": [1, 1, 1]}, "layers=[1, 1, 1] has a length of 3, but pp=2 needs 2"),
        ({"layers": []}, "a length of 0"),
        ({"layers": [1, 2], "pipeline": "interleaved"}, "two ranges, needs 4"),
        ({"layers": [2, 2]}, "adds up to 4, but the model has 3 layers"),
        ({"layers": [4, -1]}, "layers[1] must be a whole number of at least 0, not -1"),
        ({"layers": [1, 0, 2], "pp": 3}, "0 at index 1"),
        ({"layers": [1, 0, 1, 1, 0, 0], "pp": 3, "pipeline": "interleaved"}, "0 at index 1"),
        ({"layers": [True, 2]}, "layers[0] must be a whole number"),
        ({"layers": [1.0, 2.0]}, "not 1.0"),
        ({"layers": ["1", "2"]}, "not '1'"),
        ({"layers": "1,2"}, "or 'measured', not '1,2'"),
        ({"layers": 3}, "must be a list"),
        ({"layers": {1, 2}}, "must be a list"),
        (
            {"layers": [3, 0], "memory": ["150kB", "1GB"]},
            "which has 150.0 kB (rank 0); layers=[1, 2] would fit",
        ),
        ({"memory": ["1GB"] * 3}, "memory lists 3 sizes, but the layout has 2 ranks"),
        ({"memory": ["1GB", "lots"]}, "memory must be a size such as 80GB"),
        (
            {"memory": ["1GB", "1MB"], "cache_bytes": [1, "2MB"]},
            "which has 1.0 MB (rank 1), and no other cut",
        ),
        ({"cache_bytes": [1000]}, "cache_bytes lists 1 sizes"),
        ({"cache_bytes": [1000, 0]}, "not 0"),
        ({"device": ["cpu"] * 4}, "device lists 4 devices, but the layout has 2 ranks"),
    ],
    ids=str,
)
def test_a_wrong_list_is_refused_with_its_numbers_before_the_ranks_are_called(options, cause):
    workers = mock.Mock()
    options = {"pp": 2, "device": "cpu", "kernels": "torch", "_workers": workers} | options
    for function in zoo.load, zoo.plan:
        with pytest.raises(ValueError, match=re.escape(cause)):
            function(tiny("llama").folder, **options)
    assert not workers.mock_calls


@pytest.mark.parametrize(
    ("value", "size"),
    [("24GB", 24 * 10**9), (" 1.5 GiB", 3 * 2**29), ("4.1m", 4_100_000), ("500", 500), (np.int32(7), 7)],
)
def test_a_size_is_read_as_people_write_it(value, size):
    assert parse_size("memory", value) == size


@pytest.mark.parametrize("value", ["", "GB", "0GB", "-1GB", "1,2", "1e9", 1.5, True, 0, b"1"])
def test_anything_else_is_no_size(value):
    with pytest.raises(ValueError, match="memory must be a size"):
        parse_size("memory", value)


def test_a_load_fits_each_ranks_memory_and_still_generates(load):
    reference = tiny("llama")
    _, last = zoo.plan(reference.folder, 1, 2, layers=[3, 0], device="cpu").ranks
    model = load(reference.folder, 1, 2, memory=["1GB", last.held_bytes])
    assert model.plan.layers == [3, 0]
    assert [rank.memory for rank in model.plan.ranks] == [10**9, last.held_bytes]
    check(model, reference)


def test_a_plan_cannot_measure():
    with pytest.raises(ValueError, match="read model.plan"):
        zoo.plan(tiny("llama").folder, pp=2, layers="measured")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--layers", "0,3"],
        ["--layers", "3,0"],
        ["--layers", "0,2,1,0", "--pipeline", "interleaved"],
        ["--layers", "measured"],
    ],
    ids=" ".join,
)
def test_verify_compares_every_layer_at_any_cut(load, monkeypatch, flags):
    monkeypatch.setattr("zoo.verification.comparison.load", load)
    status, printed, complaint = run_zoo("verify", tiny("llama").folder, "--pp", 2, *flags)
    assert status == 0 and "Everything matches" in printed, complaint
    assert all(f"layer {layer} " in printed for layer in range(3))


@pytest.mark.parametrize("pp", [2, 3])
def test_the_cut_of_a_model_with_fewer_layers_than_ranges_can_be_listed(pp):
    options = {"pp": pp, "pipeline": "interleaved"}
    automatic = zoo.plan(tiny("gpt2").folder, **options)
    assert 0 in automatic.layers[1:-1]
    assert zoo.plan(tiny("gpt2").folder, layers=automatic.layers, **options) == automatic
