"""What each release offered still works, and what it stored still opens."""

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
    old, new = ([(name, kind, default is not None) for name, kind, default in each] for each in (old, new))
    positional = [each for each in old if each[1] == "POSITIONAL_OR_KEYWORD"]
    added = [each for each in new if each not in old]
    return (
        new[: len(positional)] == positional
        and all(each in new for each in old)
        and all(is_optional or kind.startswith("VAR") for _, kind, is_optional in added)
    )


def within(old, new):
    """Whether the JSON value `new` is `old` with perhaps more fields."""
    if isinstance(old, dict):
        return all(name in new and within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


def test_every_name_takes_the_calls_that_it_took(release):
    for name, old in stored(release, "names.json").items():
        value = pkgutil.resolve_name(name)
        assert old is None or accepts_the_same_calls(old, record.parameters(value)), name


def test_every_architecture_command_and_flag_remains(release):
    old = stored(release, "commands.json")
    assert set(old["architectures"]) <= set(zoo.architectures())
    for command, flags in old["flags"].items():
        assert flags.keys() <= record.flags()[command].keys(), command


def test_a_checkpoint_its_optimizer_and_its_kv_scales_give_what_they_gave(release, load):
    old, new = stored(release, "results.json"), record.results(release, load)
    assert set(old.pop("optimizer")) <= set(new.pop("optimizer"))
    assert (old.pop("sampled"), old.pop("steps")) == (new.pop("sampled"), new.pop("steps"))
    assert_close(new, old)


def test_a_training_run_resumes(release, tmp_path):
    run = shutil.copytree(release / "run", tmp_path / "run")
    arguments = [run, release / "data.jsonl", "--output", run, "--resume", "--steps", 3, *record.TRAINING]
    assert run_zoo("train", *arguments)[0] == 0
    *earlier, last = (run / "losses.jsonl").read_text().splitlines()
    assert earlier == (release / "run/losses.jsonl").read_text().splitlines()
    assert json.loads(last)["step"] == 3


def test_a_plan_has_every_field_and_figure_that_it_had(release):
    status, printed, _ = run_zoo("plan", release / "run", *record.PLANNING)
    old, new = stored(release, "plan.json"), json.loads(printed)
    assert status == 0 and within(old["layouts"], new["layouts"]) and old.keys() <= new.keys()
    assert (new["version"], new["memory"]) == (old["version"], old["memory"])
    assert new["recommended"] is None  # no layout has room for the working memory
