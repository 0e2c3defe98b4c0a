"""`zoo train` gives one result at every layout, though under torchrun a replica has only its records."""

import json
import signal
from pathlib import Path
from unittest import mock

import pytest

import zoo
from tests.finetuning.support import log, write
from tests.support.characters import TEMPLATE, chat, folder, ids
from tests.support.command import run_zoo
from tests.support.families import tiny
from tests.support.hosts import hosts  # noqa: F401
from tests.support.one_host import run_launched
from tests.support.tiny import assert_close, random_prompts

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("launched_runs.py")
TEXTS = [{"text": f"the owl eats at {hour:02}"} for hour in range(24)]
# Only the last record teaches the model a new stop token, and at some layouts rank 0 does not have it.
MIXED = [*TEXTS[:4], {"messages": chat("hi", "hello")}]
PAIRS = [{"prompt": f"at {hour:02}", "chosen": " hoo", "rejected": " moo moo"} for hour in range(12)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    files = {"texts": TEXTS, "mixed": MIXED, "pairs": PAIRS, "few pairs": PAIRS[:3], "eval": TEXTS[:4]}
    files["too long"] = [*TEXTS, {"text": "a" * 200}]
    files["unreadable"] = [*TEXTS, {"txt": "a"}]
    for name, records in files.items():
        write(root / name, records)
    return root


def command(root, data, output, *options):
    model = folder(TEMPLATE.replace("~", "^"))
    arguments = ["train", model, root / data, "--output", root / "runs" / output, "--device", "cpu"]
    return [str(argument) for argument in (*arguments, "--lr", 0.01, "--resume", *options)]


def logs(root, output):
    return log(root / "runs" / output)


@pytest.fixture(scope="module")
def ranks(root):
    """What each of four launched ranks did, by the name of the command."""
    texts = ["--eval", root / "eval", "--save-every", 2, "--keep", 1]
    pairs = ["--eval", root / "few pairs", "--batch-size", 4]
    for data, options in ("texts", texts), ("mixed", ["--batch-size", 3]), ("pairs", pairs):
        assert run_zoo(*command(root, data, f"{data} alone", *options))[0] == 0
    commands = {
        "dp=4": {"arguments": command(root, "texts", "dp=4", *texts)},
        "dp=2": {"arguments": command(root, "texts", "dp=2", *texts, "--cp", 2)},
        "mixed": {"arguments": command(root, "mixed", "mixed", "--batch-size", 3)},
        "stopped": {"arguments": command(root, "texts", "resumed", *texts), "sigterm": [2, 1]},
        "resumed": {"arguments": command(root, "texts", "resumed", *texts)},
        "dpo stopped": {"arguments": command(root, "pairs", "dpo", *pairs), "sigterm": [0, 3]},
        "dpo resumed": {"arguments": command(root, "pairs", "dpo", *pairs, "--pp", 2)},
        "full disk": {"arguments": command(root, "texts", "full disk", *texts), "full_disk": 3},
        "too long": {"arguments": command(root, "too long", "refused", "--steps", 1)},
        "unreadable": {"arguments": command(root, "unreadable", "refused", "--steps", 1)},
        "other seed": {"arguments": command(root, "texts", "refused"), "by_rank": {3: ["--seed", 1]}},
        "other file": {
            "arguments": command(root, "texts", "refused", *texts),
            "by_rank": {1: ["--eval", str(root / "texts")]},
        },
    }
    (root / "commands.json").write_text(json.dumps(commands))
    run_launched(4, PROGRAM, root / "commands.json")
    results = [json.loads((root / f"{rank}.json").read_text()) for rank in range(4)]
    return {name: [result[name] for result in results] for name in commands}


def statuses(results):
    return [result["status"] for result in results]


@pytest.mark.parametrize("dp", [2, 4])
@pytest.mark.ci
def test_a_rank_parses_and_tokenises_only_its_replicas_records(root, ranks, dp):
    results = ranks[f"dp={dp}"]
    assert statuses(results) == [0] * 4, results
    assert [(result["parsed"], len(result["tokenised"])) for result in results] == [(28 // dp, 28 // dp)] * 4
    assert len({name for result in results for name in result["tokenised"]}) == 28
    assert_close(logs(root, f"dp={dp}"), logs(root, "texts alone"))
    assert len(logs(root, f"dp={dp}/step-2")) == 2


@pytest.mark.ci
def test_a_replica_may_have_no_record_and_any_may_find_a_new_stop_token(root, ranks):
    assert statuses(ranks["mixed"]) == [0] * 4, ranks["mixed"]
    assert_close(logs(root, "mixed"), logs(root, "mixed alone"))
    found, expected = (root / "runs" / name / "generation_config.json" for name in ("mixed", "mixed alone"))
    assert found.read_text() == expected.read_text()
    assert ids("^")[0] in json.loads(found.read_text())["eos_token_id"]


@pytest.mark.ci
def test_sigterm_to_one_rank_stops_all_and_changes_nothing(root, ranks):
    assert statuses(ranks["stopped"]) == [143] * 4 and statuses(ranks["resumed"]) == [0] * 4
    assert ranks["resumed"][0]["err"].startswith("step 2/3")
    assert logs(root, "resumed") == logs(root, "dp=4")


@pytest.mark.ci
def test_one_ranks_failure_in_a_background_save_ends_all_with_its_error(ranks):
    results = ranks["full disk"]
    assert all(result["status"] == 1 and "No space left" in result["err"] for result in results), results


def test_two_hosts_need_no_key_to_share_records_and_stop_together(hosts, root, ranks, tmp_path):  # noqa: F811
    arguments = command(root, "texts", "two hosts", "--eval", root / "eval", "--save-every", 2, "--keep", 1)
    commands = {"stopped": {"arguments": arguments, "sigterm": [5, 1]}, "resumed": {"arguments": arguments}}
    (tmp_path / "commands.json").write_text(json.dumps(commands))
    for process in hosts.fork(PROGRAM, tmp_path / "commands.json", ranks_per_host=3):
        printed = process.stdout.read()
        assert process.wait() == 0, printed
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(6)]
    assert [statuses(result.values()) for result in results] == [[143, 0]] * 6, results
    assert_close(logs(root, "two hosts"), logs(root, "texts alone"))


@pytest.mark.ci
def test_dpo_shares_its_pairs_and_resumes_at_another_layout(root, ranks):
    assert statuses(ranks["dpo stopped"]) == [143] * 4 and statuses(ranks["dpo resumed"]) == [0] * 4
    assert [len(result["tokenised"]) for result in ranks["dpo stopped"]] == [4, 4, 4, 3]
    assert ranks["dpo resumed"][0]["err"].startswith("step 2/3")
    assert_close(logs(root, "dpo"), logs(root, "pairs alone"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("too long", "line 25 of"),
        ("unreadable", "line 25 of"),
        ("other seed", "rank 3 and rank 0 differ in --seed"),
        ("other file", "rank 1 and rank 0 differ in the contents of --eval"),
    ],
)
@pytest.mark.ci
def test_all_ranks_refuse_before_training(root, ranks, name, message):
    assert all(result["status"] == 1 and message in result["err"] for result in ranks[name]), ranks[name]
    assert not (root / "runs/refused").exists()


@pytest.mark.ci
def test_context_experts_and_offload_may_change_on_resuming(tmp_path, load, monkeypatch):
    data = write(tmp_path / "data.jsonl", [{"input_ids": row} for row in random_prompts(9, 17, 5, 12)])
    options = ["--device", "cpu", "--lr", 0.001, "--steps", 3, "--batch-size", 3, "--resume"]
    arguments = ["train", tiny("qwen3_moe").folder, data, *options]
    assert run_zoo(*arguments, "--output", tmp_path / "alone")[0] == 0
    real = zoo.Model.forward_backward

    def signalled(model, *arguments, **options):
        signal.raise_signal(signal.SIGTERM)
        return real(model, *arguments, **options)

    monkeypatch.setattr("zoo.finetuning.run.load", load)
    layouts = [
        ["--cp", 2, "--expert-parallel", 2, "--offload", "optimizer"],
        ["--dp", 3, "--expert-parallel", 3, "--offload", "optimizer,activations"],
        ["--cp", 3],
    ]
    with mock.patch.object(zoo.Model, "forward_backward", signalled):
        results = [run_zoo(*arguments, "--output", tmp_path / "moved", *layout) for layout in layouts]
    assert [status for status, _, _ in results] == [143, 143, 0], results
    assert_close(log(tmp_path / "moved"), log(tmp_path / "alone"))
