"""`zoo verify` finds faults that are planted in a definition, and names what it could not check."""

from dataclasses import replace

import pytest
import transformers

from tests.models.vision import processors
from tests.models.vision import support as vision
from tests.support.command import run_zoo
from tests.support.encoders import encoder, mean_pooling, old_folder
from tests.support.families import CASES, LLAMA, tiny
from tests.support.matrix import run
from tests.support.tiny import random_model, saved
from zoo.blocks import ValueHead
from zoo.blocks.attention.cached import CachedAttention
from zoo.blocks.latent.indexer import Indexer
from zoo.blocks.positions import frequencies
from zoo.engine import pooling
from zoo.verification.comparison import compare

LONG = {"max_position_embeddings": 256}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "original_max_position_embeddings": 64,
    "short_factor": [1.0] * 4,
    "long_factor": [2.0, 3.0, 4.0, 5.0],
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}


def verify(folder, *options):
    status, printed, errors = run_zoo("verify", folder, "--device", "cpu", *options)
    assert printed, errors
    return status, printed


def assert_passes(folder, part):
    status, printed = verify(folder)
    assert status == 0 and part in printed and printed.splitlines()[-1].startswith("Everything"), printed


def assert_fails_in(folder, part):
    status, printed = verify(folder)
    assert status == 1 and f"first difference is in {part}" in printed, printed


def spoil(monkeypatch, block):
    """Make a kind of block give a tenth too much."""
    forward = block.forward
    monkeypatch.setattr(block, "forward", lambda *args: 1.1 * forward(*args))


@pytest.mark.parametrize(
    "model_type, task, labels",
    [
        ("llama", "Sequence", 1),
        ("llama", "Token", 1),
        ("bert", "Sequence", 3),
        run("modernbert", "Token", 3, quick=False),
    ],
)
def test_a_checkpoints_value_head_is_compared(monkeypatch, model_type, task, labels):
    auto = getattr(transformers, f"AutoModelFor{task}Classification")
    if model_type == "llama":
        folder = saved(random_model("llama", auto, **LLAMA, num_labels=labels)).folder
    else:
        folder = saved(encoder(model_type, auto, num_labels=labels)).folder
    assert_passes(folder, "the value head")
    spoil(monkeypatch, ValueHead)
    assert_fails_in(folder, "the value head")


@pytest.mark.parametrize("window", [128, 63, None])
def test_a_window_is_passed_whether_or_not_the_definition_has_it(monkeypatch, window):
    def with_wrong_window(self, at, spec):
        build(self, at, replace(spec, window=window))

    folder = saved(random_model("mistral", **LLAMA, **LONG, sliding_window=64)).folder
    if window is None:
        assert_passes(folder, "every layer, past the window of 64 tokens")
    build = CachedAttention.__init__
    monkeypatch.setattr(CachedAttention, "__init__", with_wrong_window)
    assert_fails_in(folder, "layer 0, past the window of 6")


def test_a_limit_beyond_the_longest_prompt_is_named():
    folder = saved(random_model("mistral", **LLAMA, **LONG, sliding_window=64)).folder
    status, printed = verify(folder, "--max-tokens", 100)
    assert "Not checked: the window of 64 tokens: pass --max-tokens 112" in printed
    assert status == 0 and "Everything" not in printed


def never_switching(select):
    """A faulty `select`, to which every sequence is short."""
    return lambda self, horizons: select(self, horizons.clamp(max=1))


@pytest.mark.parametrize("model_type", ["phi3", "llama"])
def test_a_rotarys_switch_is_passed(monkeypatch, model_type):
    fields = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64, **LONG}
    if model_type == "llama":
        fields = {"rope_parameters": DYNAMIC, "max_position_embeddings": 64}
    folder = saved(random_model(model_type, **LLAMA, **fields)).folder
    assert_passes(folder, "cached decoding, past the switch of positions of 64 tokens")
    for kind in frequencies.Dynamic, frequencies.LongRope:
        monkeypatch.setattr(kind, "select", never_switching(kind.select))
    assert_fails_in(folder, "layer 0, past the switch of positions")


def test_sparse_attentions_limit_is_passed(monkeypatch):
    def with_no_limit(self, *args, **options):
        build(self, *args, **options | {"budget": 200})

    config = tiny("deepseek_v32").model.config.to_dict() | {"index_topk": 60}
    folder = saved(random_model(config.pop("model_type"), **config)).folder
    assert_passes(folder, "past the limit of sparse attention of 60 tokens")
    build = Indexer.__init__
    monkeypatch.setattr(Indexer, "__init__", with_no_limit)
    assert_fails_in(folder, "layer 0, past the limit of sparse attention")


@pytest.mark.parametrize("case", [run(case, quick=case == "llava") for case in vision.FAMILIES])
def test_a_tower_is_compared(load, monkeypatch, case):
    folder = processors.checkpoint(case)
    status, printed = verify(folder)
    assert status == 0 and "the vision tower, through" in printed and "after an image" in printed, printed
    has_videos = case.startswith(("qwen", "gemma4"))
    assert ("Not checked: videos" in printed) == has_videos
    assert ("Everything" not in printed) == has_videos
    spoil(monkeypatch, type(vision.tower_of(load(folder))))
    assert_fails_in(folder, "the vision tower")


def test_a_tower_without_a_processor_is_named():
    status, printed = verify(vision.tiny("llava").folder)
    assert status == 0 and "Not checked: the vision tower" in printed and "Everything" not in printed


@pytest.mark.slow
def test_sentence_transformers_modules_are_compared(monkeypatch):
    folder = old_folder(mean_pooling(), ("Dense", {"in_features": 48, "out_features": 8}), nested=True)
    assert_passes(folder, "the sentence-transformers modules")
    monkeypatch.setitem(pooling.POOLINGS, "mean", pooling.POOLINGS["last"])
    assert_fails_in(folder, "the sentence-transformers modules")


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if "/" in case])
def test_every_variant_that_transformers_has_passes(case):
    folder = tiny(case).folder
    config, _ = transformers.PretrainedConfig.get_config_dict(folder)
    if config["architectures"][0] not in dir(transformers):
        pytest.skip("transformers lacks this family")
    differences, unchecked = compare(str(folder), 1, 1, device="cpu")
    assert [difference for difference in differences if not difference.matches] == []
    assert unchecked == []
