"""The runs and models that each release stored open whole."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

from tests.released import record_runs
from tests.support.tiny import assert_close

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/runs.json"))
pytestmark = [
    pytest.mark.ci,
    pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name),
]


def recorded(release):
    return json.loads((release / "runs.json").read_text())


@pytest.fixture
def copy(release, tmp_path):
    return shutil.copytree(release, tmp_path / "stored")


def test_models_adapters_exports_and_value_heads_give_what_they_gave(release, load):
    assert_close(record_runs.results(release, load), recorded(release)["models"])


def test_an_adapter_finds_the_base_that_it_names(release, copy, load):
    file = copy / "lora/adapter_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(copy / "base")})
    )
    found = load(copy / "lora").logprobs(record_runs.PROMPT)[0]
    assert_close(found.tolist(), recorded(release)["models"]["lora"])


@pytest.mark.parametrize("run", ["lora", "dpo"])
def test_a_run_goes_on_as_it_would_have(release, copy, run):
    log = record_runs.train(copy, run, "--steps", 4, "--resume")
    expected = recorded(release)["resumed"][run]
    assert log[:2] == expected[:2]
    assert_close([step["loss"] for step in log], [step["loss"] for step in expected])


def test_a_run_in_float16_goes_on(release, copy):
    log = record_runs.train(copy, "float16", "--steps", 4, "--resume")
    expected = recorded(release)["resumed"]["float16"]
    # Processors round sums of 16-bit numbers differently; docs/limits.md gives this bound.
    assert [step["loss"] for step in log] == pytest.approx([step["loss"] for step in expected], abs=0.01)


def test_the_next_save_finishes_an_interrupted_one(release, copy, load):
    load(copy / "interrupted").save(copy / "interrupted")
    assert not list((copy / "interrupted").glob(".zoo-s*ing"))
    found, expected = (
        transformers.AutoModelForCausalLM.from_pretrained(copy / name).state_dict()
        for name in ("interrupted", "base")
    )
    assert_close(found, expected)
