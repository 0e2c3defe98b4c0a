"""Workers that raise, die or stop, and callers that are interrupted or killed."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from parallel.communicator import Refusal
from parallel.launch import Workers
from parallel.mesh import Layout
from tests.support.hosts import kill_tree


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def strike(rank, victim, blow, dtype):
    """The others wait for the victim: in shared memory for floats, and in Gloo for integers."""
    tp = rank.mesh(Layout(tp=rank.size), "cpu").tp
    tp.all_reduce(torch.ones(1, dtype=dtype))
    if rank.index == victim:
        blow()
    tp.all_reduce(torch.ones(1, dtype=dtype))


@pytest.mark.parametrize(
    ("victim", "blow", "dtype", "words"),
    [
        (2, lambda: {}["missing"], torch.int64, r"(?s)rank 2 raised KeyError: 'missing'.*Traceback.*strike"),
        (1, lambda: signal.raise_signal(signal.SIGKILL), torch.int64, r"rank 1 \(.*killed by SIGKILL"),
        (0, lambda: os._exit(3), torch.float32, r"rank 0 \(.*exited with code 3"),
        (1, lambda: signal.raise_signal(signal.SIGSTOP), torch.float32, "rank 1 did not respond .* 2 s"),
    ],
    ids=["raises", "killed", "exits", "stopped"],
)
@pytest.mark.after_quick
def test_a_fault_names_its_rank_and_ends_all_workers(victim, blow, dtype, words):
    with Workers(3, timeout=2, preload=[__name__]) as workers:
        pids = workers.pids
        start = time.monotonic()
        with pytest.raises(RuntimeError, match=words):
            workers.call(strike, victim, blow, dtype)
        assert time.monotonic() - start < 10
        assert not any(map(psutil.pid_exists, pids))
        with pytest.raises(RuntimeError, match=f"closed after rank {victim}"):
            workers.call(id)


def test_a_refusal_by_one_rank_is_a_fault():
    def refuse_alone(rank):
        if rank.index:
            raise Refusal(ValueError("just me"))

    with Workers(2) as workers, pytest.raises(RuntimeError, match="rank 1 refused .* just me"):
        workers.call(refuse_alone)


def test_a_failure_to_start_is_reported():
    with Workers(2, preload=["absent_module"]) as workers, pytest.raises(RuntimeError, match="absent_module"):
        workers.call(id)


CALLER = """
import threading, time
from parallel.launch import Workers

def work(rank, obedient):
    rank.notify("working")
    while rank.index == 0 and not (obedient and rank.interrupted()):
        time.sleep(0.01)

made = []
starter = threading.Thread(target=lambda: made.append(Workers(2)))  # they must outlive this thread
starter.start()
starter.join()
[workers] = made
print(*workers.pids)
for obedient in True, False:
    try:
        workers.call(work, obedient, on_note=print)
    except KeyboardInterrupt:
        try:
            print(workers.call(lambda rank: "alive"))
        except RuntimeError as error:
            print(error)
time.sleep(600)
"""


@pytest.fixture
def caller(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-u", "-c", CALLER],
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as process:
        yield process
        kill_tree(process)


@pytest.mark.slow
@pytest.mark.ci
def test_ctrl_c_keeps_the_workers_if_the_call_returns_and_ends_them_if_not(caller):
    pids = [int(pid) for pid in caller.stdout.readline().split()]
    for outcome in "alive", "interrupted call did not return":
        assert caller.stdout.readline() == "working\n"
        os.killpg(caller.pid, signal.SIGINT)
        for pid in pids:
            os.kill(pid, signal.SIGINT)
        assert outcome in caller.stdout.readline()
    assert not any(map(psutil.pid_exists, pids))


def test_a_killed_caller_leaves_nothing_even_of_a_stopped_rank(caller, tmp_path):
    pids = [int(pid) for pid in caller.stdout.readline().split()]
    family = [child.pid for child in psutil.Process(caller.pid).children(recursive=True)]
    shared = {area.path for pid in pids for area in psutil.Process(pid).memory_maps()}
    assert not any(path.startswith("/dev/shm") for path in shared)
    os.kill(pids[1], signal.SIGSTOP)
    caller.kill()
    deadline = time.monotonic() + 5
    while any(map(is_running, family)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not list(tmp_path.iterdir())
