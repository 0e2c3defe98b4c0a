"""What each release documented still works, and what it stored still opens."""

import json
import pkgutil
import shutil
from pathlib import Path

import pytest

import zoo
from tests.released import record
from tests.support.command import run_zoo
from tests.support.tiny import assert_close

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/names.json"))
pytestmark = [pytest.mark.ci, pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)]


def stored(release, name):
    return json.loads((release / name).read_text())


def accepts_the_same_calls(old, new):
    """A default may change, with a line in the changelog, but a parameter that had one keeps one."""
    positional = [parameter for parameter in old if parameter[1] == "POSITIONAL_OR_KEYWORD"]
    added = [parameter for parameter in new if parameter not in old]
    return (
        new[: len(positional)] == positional
        and all(parameter in new for parameter in old)
        and all(has_default or kind.startswith("VAR") for _, kind, has_default in added)
    )


def test_every_name_takes_the_calls_that_it_took(release):
    for name, old in stored(release, "names.json").items():
        value = pkgutil.resolve_name(name)
        assert old is None or accepts_the_same_calls(old, record.parameters(value)), name


def test_every_architecture_command_and_flag_remains(release):
    old = stored(release, "commands.json")
    assert set(old["architectures"]) <= set(zoo.architectures())
    for command, flags in old["flags"].items():
        assert set(flags) <= set(record.flags()[command]), command


def test_a_checkpoint_its_optimizer_and_its_kv_scales_give_what_they_gave(release, load):
    old, new = stored(release, "results.json"), record.results(release, load)
    assert set(old.pop("optimizer")) <= set(new.pop("optimizer"))
    assert old.pop("steps") == new.pop("steps")
    assert_close(new, old)


def test_a_training_run_resumes(release, tmp_path):
    run = shutil.copytree(release / "run", tmp_path / "run")
    arguments = [run, release / "data.jsonl", "--output", run, "--resume", "--steps", 3, *record.TRAINING]
    assert run_zoo("train", *arguments)[0] == 0
    *earlier, last = (run / "losses.jsonl").read_text().splitlines()
    assert earlier == (release / "run/losses.jsonl").read_text().splitlines()
    assert json.loads(last)["step"] == 3


def test_a_plan_has_every_field_that_it_had(release):
    status, printed, _ = run_zoo("plan", release / "run", *record.PLANNING)
    assert status == 0
    assert set(stored(release, "plan.json")) <= record.field_paths(json.loads(printed))
