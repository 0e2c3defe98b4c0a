"""Ranks started by torchrun or by the program, on one host and on two."""

import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from parallel.launch.digest import digest
from tests.support.hosts import hosts, kill_tree  # noqa: F401

PROGRAM = ["-m", "tests.parallel.launched_program"]


@pytest.fixture(autouse=True)
def in_the_project(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


def read_until(process, words, count):
    output = ""
    while output.count(words) < count:
        line = process.stdout.readline()
        assert line, output
        output += line


def finish(process):
    try:
        output = process.communicate(timeout=120)[0]
    finally:
        kill_tree(process)
    assert process.returncode == 0, output
    return output


@pytest.mark.after_quick
def test_torchrun_on_one_host():
    steps = ["calls", "follows", "groups", "leaks", "raises", "leaves", "stops"]
    options = ["--nproc-per-node=3", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    process = subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1", *PROGRAM, *steps],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},  # for the groups that the program makes itself
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert finish(process).count("] passed") == 3 * len(steps)


@pytest.mark.slow
@pytest.mark.ci
def test_two_hosts_work_together_until_their_link_is_cut(hosts):  # noqa: F811
    agents = hosts.torchrun(*PROGRAM, "two_hosts", "work_until_lost", ranks_per_host=2)
    for agent in agents:
        read_until(agent, "working", 2)
    hosts.cut_link()
    for agent, words in zip(
        agents, ["error: rank 2 did not", "error: the host of the program's rank 0"], strict=True
    ):
        read_until(agent, words, 2)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_host_is_named_long_before_the_timeout(hosts, victim):  # noqa: F811
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": hosts.ADDRESSES[0], "MASTER_PORT": hosts.PORT}
    place["GLOO_SOCKET_IFNAME"] = "eth0"  # for the group that the program makes itself
    steps = [*PROGRAM, "own_world", "work_patiently_until_lost"]
    ranks = [hosts.python(host, *steps, env=place | {"RANK": str(host)}) for host in range(2)]
    for rank in ranks:
        read_until(rank, "working", 1)
    hosts.kill(victim)
    assert f"rank {victim}" in finish(ranks[1 - victim]).partition("error: ")[2].splitlines()[0]


@dataclass
class Request:
    ids: object


class Checkpoint:
    def __init__(self, name, path):
        self.name = name
        self.path = path

    def fingerprint(self):
        return self.name


def test_the_digest_tells_values_apart():
    ones = torch.ones(4)
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        [1],
        (1,),
        {1},
        {1: 1},
        {1: 2},
        [[1], 2],
        [1, [2]],
        None,
        len,
        digest,
        int,
    ]
    values += [ones, ones * 2, ones.view(2, 2), ones.view(torch.int32), torch.float16, torch.bfloat16]
    values += [ones.numpy(), ones.numpy() * 2, Request([1]), Request([2]), Path("a"), Path("b")]
    values += [Checkpoint("a", "x"), Checkpoint("b", "x")]
    assert len(set(map(digest, values))) == len(values)


def test_the_digest_ignores_what_differs_between_processes():
    def make(number):
        cycle = Request([])
        cycle.ids.append(cycle)
        strided = torch.ones(3, 1 + number)[:, 0]
        table = dict.fromkeys(["ab", "ba"][number])
        return [lambda: number, cycle, strided, table, threading.Lock(), Checkpoint("a", number)]

    assert digest(make(0)) == digest(make(1))
