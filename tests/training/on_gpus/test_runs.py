"""`zoo train` on GPUs, whose replicas each get only their samples."""

import pytest

from tests.finetuning.support import log, write
from tests.support.characters import folder
from tests.support.command import run_zoo

pytestmark = pytest.mark.slow

PAIRS = [{"prompt": f"at {hour}", "chosen": " hoo", "rejected": " moo moo"} for hour in range(3)]


def test_dpo_scores_its_reference_and_keeps_its_saves(gpus, tmp_path, monkeypatch):
    data = write(tmp_path / "data.jsonl", PAIRS)
    arguments = ["train", folder(), data, "--lr", 0.001, "--steps", 2, "--save-every", 1, "--keep", 1]
    assert run_zoo(*arguments, "--output", tmp_path / "cpu", "--device", "cpu")[0] == 0
    monkeypatch.setattr("zoo.finetuning.run.load", gpus.load)
    status, _, err = run_zoo(*arguments, "--output", tmp_path / "gpu", "--dp", 2)
    assert status == 0, err
    losses, expected = ([step["loss"] for step in log(tmp_path / name)] for name in ("gpu", "cpu"))
    assert losses == pytest.approx(expected, rel=1e-4)
    assert len(log(tmp_path / "gpu/step-1")) == 1
