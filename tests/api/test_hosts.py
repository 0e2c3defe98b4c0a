"""Models on hosts that were started by environment variables alone: what crosses, how often, and where."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import hosts as benchmark
from tests.api import hosts_program
from tests.models.vision import support as vision
from tests.support.adapters import adapted
from tests.support.chatting import chat_model
from tests.support.encoders import backbone
from tests.support.families import tiny
from tests.support.hosts import distant_hosts, hosts  # noqa: F401
from tests.support.tiny import assert_close

pytestmark = pytest.mark.slow

KEY = "k" * 32
# Gives the command its own view of /etc/hosts, in which the name "first" is a loopback address on the first
# host, as Debian has it for a host's own name.
WITH_NAMES = 'mount --bind "$0" /etc/hosts && exec "$@"'


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    for variable in "ZOO_CLUSTER_KEY", "GLOO_SOCKET_IFNAME":
        monkeypatch.delenv(variable, raising=False)


def run(two_hosts, places, folder, inputs, *steps, first_address=None):
    """Each rank's results. Rank r runs on the host `places[r]`."""
    torch.save(inputs, folder / "inputs.pt")
    names = [folder / "hosts-0", folder / "hosts-1"]
    for file, address in zip(names, [first_address or "127.0.1.1", two_hosts.ADDRESSES[0]], strict=True):
        file.write_text(f"127.0.0.1 localhost\n{address} first {os.uname().nodename}\n")
    processes = []
    for rank, host in enumerate(places):
        variables = two_hosts.variables(rank, len(places)) | {"MASTER_ADDR": "first", "OMP_NUM_THREADS": "1"}
        command = ["sh", "-c", WITH_NAMES, names[host], sys.executable, "-m", hosts_program.__name__]
        processes.append(two_hosts.start(host, *command, folder, *steps, env=os.environ | variables))
    for process in processes:
        printed = process.communicate(timeout=240)[0]
        assert process.returncode == 0, printed
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(len(places))]


def assert_same(actual, expected):
    if isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same(actual_item, expected_item)
    elif isinstance(expected, str):
        assert actual == expected
    else:
        assert_close(actual, expected)


@pytest.mark.ci
def test_every_feature_works_between_unequal_hosts_without_a_key(hosts, tmp_path):  # noqa: F811
    inputs = {
        "chat": chat_model().folder,
        "adapter": adapted(chat_model(), target_modules=["q_proj", "down_proj"]).folder,
        "vision": vision.tiny("qwen2_vl").folder,
        "images": vision.mixed("qwen2_vl"),
        "encoder": backbone(),
        "experts": tiny("mixtral").folder,
    }
    results = run(hosts, [0, 1, 1], tmp_path, inputs, "features", "listeners")
    (tmp_path / "alone").mkdir()
    assert_same(results[0]["features"], hosts_program.features(inputs, tmp_path / "alone"))
    for result, host in zip(results, [0, 1, 1], strict=True):
        assert set(result["listeners"]) - {"127.0.0.1"} == {hosts.ADDRESSES[host]}


@pytest.mark.ci
def test_code_crosses_only_with_the_key_and_a_token_takes_one_round_trip(distant_hosts, tmp_path):  # noqa: F811
    keys = {
        "this rank has none": ["", KEY],
        "rank 1 has none": [KEY, ""],
        "too short": ["secret", "secret"],
        "rank 1 has another one": [KEY, KEY.upper()],
        "shared": [KEY, KEY],
    }
    inputs = {"chat": chat_model().folder, "keys": keys}
    leader, _ = run(distant_hosts, [0, 1], tmp_path, inputs, "round_trips", "code_with_other_keys")

    (call, ten_tokens, thirty_tokens), tokens = leader["round_trips"]
    assert call == 1 and thirty_tokens - ten_tokens == 20 and ten_tokens <= 10 + 2
    assert tokens == [chat_model().greedy([30], 30)]

    _, expected_loss = hosts_program.code(inputs, tmp_path)
    for name, (error, later_loss) in leader["code_with_other_keys"].items():
        assert later_loss == pytest.approx(expected_loss, rel=1e-4)
        assert (tmp_path / name / "together").exists()
        assert (tmp_path / name / "led").exists() == (name == "shared")
        if name == "shared":
            assert error is None
        else:
            assert name in error and "ZOO_CLUSTER_KEY" in error and "marking_loss" in error


@pytest.mark.ci
def test_ranks_of_one_host_listen_on_loopback_and_need_no_key(hosts, tmp_path):  # noqa: F811
    inputs = {"chat": chat_model().folder}
    results = run(hosts, [0, 0], tmp_path, inputs, "listeners", "code", first_address=hosts.ADDRESSES[0])
    assert [result["listeners"] for result in results] == [["127.0.0.1"]] * 2
    assert results[0]["code"][0] is None and (tmp_path / "led").exists()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs a core for each host")
def test_the_benchmark_of_hosts_runs(distant_hosts, tmp_path):  # noqa: F811
    file = tmp_path / "results.json"
    benchmark.main(["--quick", "--parts", "delay", "--model", str(tiny("llama").folder), "--json", str(file)])
    (row,) = json.loads(file.read_text())["rows"]
    assert row["against"] == "no delay" and row["ratio"] > 0
