"""What `zoo train` holds fixed on resuming, and what it prints of records."""

import json
import shutil
import warnings

import pytest

import zoo
from loaders.files.atomic_write import locked
from tests.finetuning.support import RECORDS, log, train, write
from tests.support.adapters import adapted
from tests.support.characters import TEMPLATE, chat, folder
from tests.support.command import run_zoo
from tests.support.families import LLAMA, tiny
from tests.support.mock_hub import mock_hub
from tests.support.tiny import random_model
from zoo.core.terminal import printable

RECORD = {"messages": chat("hi", "yo"), "system": "be kind"}


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    assert train(write(root / "data.jsonl", [RECORD]), root / "out")[0] == 0
    return root / "out"


@pytest.fixture
def output(begun, tmp_path):
    return shutil.copytree(begun, tmp_path / "out")


def resume(output, *options, record=RECORD, model=None):
    data = write(output.with_name("data.jsonl"), [record])
    arguments = ["--output", output, "--device", "cpu", "--resume", "--steps", 2, *options]
    status, _, err = run_zoo("train", model or folder(), data, *arguments)
    return status, err


@pytest.mark.parametrize(
    "change",
    [
        {"system": "be rude"},
        {"tools": [{"name": "add"}]},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ],
)
def test_a_change_in_any_field_of_a_record_is_refused(output, change):
    status, err = resume(output, record=RECORD | change)
    assert status == 1 and "differ in a field such as tools or system" in err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--ignore", "trailing_messages"], "has ignore [], so cannot go on with ['trailing_messages']"),
        (["--freeze", "norm"], "has freeze [], so cannot go on with ['norm']"),
        (["--router-loss", "0.1"], "has router_loss None, so cannot go on with 0.1"),
        (["--revision", "v2"], "began with no --revision"),
    ],
)
def test_an_option_that_changes_what_is_learnt_is_refused(output, options, cause):
    status, err = resume(output, *options)
    assert status == 1 and cause in err


def test_a_changed_template_is_refused(output):
    status, err = resume(output, model=folder(f"{TEMPLATE} "))
    assert status == 1 and "the chat template" in err


def test_a_run_that_recorded_less_goes_on_with_a_warning_and_is_held_to_the_rest_from_then_on(output):
    settings = json.loads((output / "train.json").read_text())
    earlier = ("version", "data_digest", "batch_size", "seed", "model", "model_identity", "dtype")
    write(output / "train.json", [{name: settings[name] for name in earlier}])
    record = RECORD | {"images": ["cat.png"], "weight": 2}
    assert "other records" in resume(output, record={"messages": chat("hi", "no")})[1]
    with pytest.warns(UserWarning, match="does not record .* tools or system; --ignore; .* chat template"):
        assert resume(output, "--ignore", "images, weight", record=record)[0] == 0
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert resume(output, "--ignore", "weight", "--ignore", "images", record=record)[0] == 0
    assert len(log(output)) == 2 and json.loads((output / "train.json").read_text())["router_loss"] == 0
    assert resume(output, "--ignore", "images,weight", record=record | {"system": "be rude"})[0] == 1


@pytest.mark.slow
def test_a_run_stays_on_its_commit_when_the_branch_moves(tmp_path, monkeypatch):
    moved = shutil.copytree(folder(), tmp_path / "moved")
    random_model("llama", seed=1, **LLAMA).save_pretrained(moved)
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        for name, later in [("steady", folder()), ("shaken", moved)]:
            hub.add("us/model", folder())
            assert resume(tmp_path / name, "--lora", 2, "--steps", 1, model="us/model")[0] == 0
            hub.add("us/model", later)
            assert resume(tmp_path / name, "--lora", 2, model="us/model")[0] == 0
    assert log(tmp_path / "shaken") == log(tmp_path / "steady")


def test_dpo_refuses_a_change_in_the_adapter_that_it_compares_with(tmp_path):
    first = adapted(tiny("llama"), target_modules=["q_proj"]).folder
    pair = {"prompt": "the ", "chosen": "owl", "rejected": "yak"}
    assert resume(tmp_path / "out", "--lora", first, record=pair)[0] == 0
    shutil.copy(tmp_path / "out/adapter_model.safetensors", first)
    status, err = resume(tmp_path / "out", "--lora", first, record=pair)
    assert status == 1 and "which DPO compares with" in err


def test_a_second_run_stays_out_of_the_folder(output):
    before = log(output)
    with locked(output / ".zoo-training.lock"):
        status, err = resume(output)
    assert status == 1 and "another zoo train" in err and log(output) == before


def test_show_spells_out_what_a_terminal_would_obey(tmp_path):
    data = write(tmp_path / "data\x1b[8m.jsonl", [{"text": "seen\rhidden\x0c"}, *RECORDS])
    _, out, _ = train(data, tmp_path / "out", "--show", 1)
    assert r"data\x1b[8m.jsonl" in out and r"s⟦een\rhidden\x0c~⟧" in out


def test_an_error_spells_out_what_a_terminal_would_obey(tmp_path):
    data = tmp_path / "data\x1b[8m.jsonl"
    data.touch()
    assert r"data\x1b[8m.jsonl has no records" in train(data, tmp_path / "out")[2]


def test_only_control_characters_are_spelt_out():
    plain = "tab\tline\né 字 👩\u200d🔬"
    assert printable(f"{plain}\x1b\x9b\x08\u202e\ud800") == plain + r"\x1b\x9b\x08\u202e\ud800"


@pytest.mark.parametrize("lora", [[], ["--lora", 2]], ids=["whole", "lora"])
def test_a_run_keeps_the_config_that_it_began_with(tmp_path, lora):
    changes = ["--config", '{"rms_norm_eps": 0.5}', "--generation-config", '{"top_k": 3}', *lora]
    output = tmp_path / "out"
    assert train(write(tmp_path / "data.jsonl", [RECORD]), output, *changes)[0] == 0
    status, complaint = resume(output, *lora)
    assert status == 1 and "has config {'rms_norm_eps': 0.5}, so cannot go on with None" in complaint
    assert resume(output, *changes)[0] == 0 and len(log(output)) == 2
    with zoo.load(output, device="cpu") as model:
        assert model.checkpoint.fields["rms_norm_eps"] == 0.5
    assert json.loads((output / "generation_config.json").read_text())["top_k"] == 3
