"""The commands that do not train follow --cp and --expert-parallel, and refuse --offload."""

import json
import re
import shutil

import pytest
import transformers

import zoo
from tests.support import characters
from tests.support.command import run_zoo
from tests.support.families import tiny
from tests.support.stored import stored_tensors
from tests.support.tiny import assert_close

pytestmark = pytest.mark.slow
LAYOUT = ["--cp", 2, "--expert-parallel", 2]
TEXT = "the owl eats at midnight"


@pytest.fixture
def model(tmp_path, load, monkeypatch):
    monkeypatch.setattr(zoo, "load", load)
    monkeypatch.setattr("zoo.verification.comparison.load", load)
    folder = shutil.copytree(tiny("qwen3_moe").folder, tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(characters.folder()).save_pretrained(folder)
    return folder


def printed(*arguments):
    status, out, err = run_zoo(*arguments)
    assert status == 0, err
    return out


def test_verify_names_the_layout_that_it_ran(model):
    assert "matches transformers at tp=1, pp=1, cp=2, expert_parallel=2." in printed("verify", model, *LAYOUT)


def test_embed_calibrate_and_export_give_what_one_rank_does(model, tmp_path):
    (tmp_path / "text").write_text(TEXT)

    def results(name, *flags):
        printed("calibrate", model, tmp_path / "text", "-o", tmp_path / f"{name}.json", *flags)
        printed("export", model, tmp_path / name, *flags)
        vector = json.loads(printed("embed", model, TEXT, *flags))
        scales = re.findall(r"\d+\.\d+(?:e-\d+)?", (tmp_path / f"{name}.json").read_text())
        assert scales
        return vector, list(map(float, scales)), stored_tensors(tmp_path / name)

    for found, expected in zip(results("split", *LAYOUT), results("alone"), strict=True):
        assert_close(found, expected)


def test_offload_is_refused(model, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    calibrate = ["calibrate", model, tmp_path / "text", "-o", tmp_path / "scales.json"]
    for command in ["verify", model], ["embed", model, TEXT], ["export", model, tmp_path / "out"], calibrate:
        status, _, err = run_zoo(*command, "--offload", "optimizer")
        assert status == 1 and "offload is for training" in err
