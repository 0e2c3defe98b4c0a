"""Exactly the files that a model's own configs and indexes name are fetched, from a Hub on loopback."""

import json
import shutil
from contextlib import nullcontext

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

import zoo
from tests.support.adapters import adapted
from tests.support.encoders import TEXTS, mean_pooling, old_folder, with_tokenizer
from tests.support.families import LLAMA, tiny
from tests.support.mock_hub import mock_hub
from tests.support.tiny import assert_close, new_folder, random_model, random_prompts, saved
from zoo.checkpoint.checkpoint import Checkpoint

IDS = random_prompts(11)[0]
CLUTTER = [
    *("8bit_gptq/config.json", "8bit_gptq/model.safetensors", "2024_run/optimizer.pt", "trainer_state.json"),
    *(
        "model.fp16.safetensors",
        "pytorch_model.bin",
        "onnx/tokenizer.json",
        "notes.txt",
        "consolidated.00.pth",
    ),
]


@pytest.fixture
def hub(monkeypatch):
    with mock_hub(monkeypatch, new_folder()) as hub:
        yield hub


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def clutter(folder):
    """Returns the files that the folder had before."""
    own = names(folder)
    for name in set(CLUTTER) - own:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("another tool's")
    return own


def change(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def assert_computes(model, reference=None):
    assert_close(model.logits([IDS])[0], (reference or tiny("llama")).logits(IDS))


def single():
    return with_tokenizer(tiny("llama").model, chat_template="{{ messages[0].content }}")


def oddly_sharded():
    folder = saved(tiny("llama").model, max_shard_size="100KB").folder
    index = folder / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"]
    (folder / "original").mkdir()
    for file in set(files.values()):
        (folder / file).rename(folder / f"original/[part]{file}")
    change(index, weight_map={name: f"original/[part]{file}" for name, file in files.items()})
    return folder


def named_in_the_config():
    folder = single()
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    change(folder / "config.json", transformers_weights="weights.safetensors")
    return folder


@pytest.mark.parametrize("make", [single, oddly_sharded, named_in_the_config])
def test_other_tools_files_are_not_fetched(load, hub, tmp_path, make):
    own = clutter(folder := make())
    hub.add("us/model", folder)
    zoo.plan("us/model", device="cpu")
    assert hub.fetched == {"config.json", "generation_config.json"}
    load("us/model", 2).save(tmp_path)
    assert hub.fetched == own
    assert_computes(load(tmp_path))


def test_modules_are_fetched_wherever_they_lie(load, hub):
    folder = old_folder(mean_pooling(), ("Dense", {"in_features": 48, "out_features": 8}), nested=True)
    (folder / "2_Dense").rename(folder / "projection")
    (folder / "modules.json").write_text(
        (folder / "modules.json").read_text().replace("2_Dense", "projection")
    )
    expected, own = load(folder).embed(TEXTS), clutter(folder)
    hub.add("us/model", folder)
    assert_close(load("us/model").embed(TEXTS), expected)
    assert hub.fetched == own


def test_a_pickled_base_beside_an_adapter_is_fetched(load, hub):
    reference = adapted(tiny("llama"), target_modules=["q_proj"])
    shutil.copy(tiny("llama").folder / "config.json", reference.folder)
    torch.save(load_file(tiny("llama").folder / "model.safetensors"), reference.folder / "pytorch_model.bin")
    change(reference.folder / "adapter_config.json", base_model_name_or_path="us/gone")
    hub.add("us/both", reference.folder)
    assert_computes(load("us/both"), reference)


def test_an_adapter_names_the_revision_of_its_base(load, hub):
    reference = adapted(tiny("llama"), target_modules=["q_proj"])
    change(reference.folder / "adapter_config.json", base_model_name_or_path="us/base", revision="v1")
    hub.add("us/base", saved(random_model("llama", seed=1, **LLAMA)).folder)
    hub.add("us/base", tiny("llama").folder, "v1")
    hub.add("us/adapter", reference.folder, "v2")
    assert_computes(load("us/adapter", revision="v2"), reference)


def test_a_subfolder_is_named_as_in_transformers(load, hub, tmp_path):
    shutil.copytree(tiny("gpt2").folder, tmp_path, dirs_exist_ok=True)
    own = names(shutil.copytree(single(), tmp_path / "runs/best"))
    hub.add("us/models", tmp_path)
    for name in ("us/models", tmp_path):
        model = load(name, subfolder="runs/best/")
        assert_computes(model)
        assert model.tokenize("a") == [[2, 5, 3]]
        assert Checkpoint(name, subfolder="runs/best", config_only=True).model_type == "llama"
        with pytest.raises(OSError, match="worst has no config.json"):
            load(name, subfolder="worst")
        with pytest.raises(ValueError, match="subfolder= names '../a'"):
            load(name, subfolder="../a")
    assert hub.fetched == {f"runs/best/{name}" for name in own}


@pytest.mark.parametrize("has_listing", [True, False])
def test_offline_the_cache_needs_only_what_is_read(load, hub, monkeypatch, has_listing):
    own = clutter(folder := oddly_sharded())
    hub.add("us/model", folder)
    if has_listing:
        huggingface_hub.snapshot_download("us/model", allow_patterns="config.json")
    for name in own:
        huggingface_hub.hf_hub_download("us/model", name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_computes(load("us/model"))


def offline_without(hub, monkeypatch, pattern):
    hub.add("us/model", single())
    huggingface_hub.snapshot_download("us/model", ignore_patterns=pattern)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


CALLS = {
    "ids": lambda model: model.generate([IDS], max_tokens=1),
    "text": lambda model: model.logits("a"),
    "chat": lambda model: model.chat([{"role": "user", "content": "a"}], max_tokens=1),
    "save": lambda model: model.save(new_folder()),
}


@pytest.mark.parametrize(
    ("absent", "failing"),
    [
        ("chat_template.jinja", ["chat", "save"]),
        ("generation_config.json", ["ids", "chat", "save"]),
        ("tokenizer_config.json", ["ids", "text", "chat", "save"]),
        ("tokenizer.json", ["text", "chat"]),
    ],
)
def test_offline_the_calls_that_need_an_absent_file_fail(load, hub, monkeypatch, absent, failing):
    offline_without(hub, monkeypatch, absent)
    assert_computes(model := load("us/model"))
    for name, call in CALLS.items():
        with pytest.raises(FileNotFoundError, match=absent) if name in failing else nullcontext():
            call(model)
    if "save" in failing:
        with pytest.raises(FileNotFoundError, match=absent):
            load("us/model", trainable=True)


def test_offline_the_caller_may_give_the_stop_tokens(load, hub, monkeypatch):
    offline_without(hub, monkeypatch, "generation_config.json")
    model = load("us/model", generation_config={"eos_token_id": 7})
    assert model.generate([IDS], logit_bias={7: 100})[0].token_ids == [7]


def test_offline_a_cache_without_a_listing_must_know_of_the_generation_config(load, hub, monkeypatch):
    hub.add("us/model", tiny("llama").folder)
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("us/model", name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match="generation_config.json"):
        CALLS["ids"](load("us/model"))


def test_offline_absent_weights_are_named(load, hub, monkeypatch):
    offline_without(hub, monkeypatch, "model*")
    with pytest.raises(FileNotFoundError, match="model.safetensors"):
        load("us/model")


def test_a_download_that_keeps_breaking_off_is_an_os_error(load, hub, monkeypatch):
    hub.add("us/model", tiny("llama").folder)
    hub.breaking.add("model.safetensors")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's attempts
    with pytest.raises(FileNotFoundError, match="the Hub did not give it: RemoteProtocolError"):
        load("us/model")


@pytest.mark.parametrize("name", ["us/model", "model"])
@pytest.mark.parametrize("kind", ["ProxyError", "XetDownloadError"])
def test_any_failure_of_the_hubs_client_is_an_os_error(load, monkeypatch, name, kind):
    def fail(*arguments, **options):
        raise type(kind, (Exception,), {})("the way is shut")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(FileNotFoundError, match=f"{kind}: the way is shut"):
        load(name)


def test_gpt2_is_the_hubs_checkpoint_unless_a_config_sizes_a_random_one(load, hub):
    hub.add("gpt2", tiny("gpt2").folder)
    assert_computes(load("gpt2"), tiny("gpt2"))
    for name, options in [("gpt2", {"config": {}}), ("GPT2LMHeadModel", {})]:
        with pytest.warns(UserWarning, match="random"):
            load(name, **options)
    with pytest.raises(ValueError, match="has no subfolder, file or revision 'v1'"):
        load("llama", revision="v1")


@pytest.mark.parametrize(
    ("name", "revision", "reason"),
    [
        ("us/gated", None, "it is gated"),
        ("us/gated", "v9", "no revision 'v9'"),
        ("us/absent", None, "no such repository, or it is private"),
    ],
)
def test_the_hubs_reason_is_kept(load, hub, name, revision, reason):
    hub.add("us/gated", tiny("llama").folder)
    hub.gated.add("us/gated")
    with pytest.raises(FileNotFoundError, match=reason):
        load(name, revision=revision)
