"""Calls on one rank in this process and on workers."""

import gc
import importlib.util
import ipaddress
import os
import pickle
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from parallel.communicator import Refusal
from parallel.launch import Workers, launched_size, start_ranks
from parallel.mesh import Layout
from parallel.transport import wire

TIMEOUT = 3


@pytest.fixture(scope="module")
def workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "5")
        started = start_ranks(2, timeout=TIMEOUT, preload=["colorsys"])
    with started:
        yield started


@pytest.fixture(params=[1, 2])
def ranks(request):
    return start_ranks(1) if request.param == 1 else request.getfixturevalue("workers")


def world(rank):
    return rank.mesh(Layout(tp=rank.size), "cpu").world


def throw(rank, error):
    raise error


class Picky(ValueError):
    def __init__(self, length, *, limit):
        super().__init__(f"{length} is over {limit}")
        self.limit = limit


def test_each_rank_has_its_index_process_and_lasting_state(ranks):
    ranks.call(lambda rank, base: rank.state.update(value=base + rank.index), 10)
    reports = ranks.call(
        lambda rank: world(rank).gather_objects((rank.state["value"], rank.size, os.getpid()))
    )
    assert reports == [(10 + index, ranks.size, pid) for index, pid in enumerate(ranks.pids)]
    assert (ranks.local is None) == (os.getpid() not in ranks.pids) == (ranks.size > 1)


def test_notes_come_from_rank_0_in_order_during_the_call(ranks, tmp_path):
    def talk(rank):
        for note in range(50):
            rank.notify((rank.index, note))
        while not (tmp_path / "49").exists():
            time.sleep(0.01)

    notes = []

    def on_note(note):
        notes.append(note)
        (tmp_path / str(note[1])).touch()

    ranks.call(talk, on_note=on_note)
    assert notes == [(0, note) for note in range(50)]


def test_a_refusal_gives_its_own_error_and_the_ranks_live_on(ranks):
    def refuse(rank):
        with world(rank).together():
            if rank.index == rank.size - 1:
                raise Picky(9, limit=8)

    with pytest.raises(Picky, match="9 is over 8") as caught:
        ranks.call(refuse)
    assert caught.value.limit == 8
    with pytest.raises(ValueError, match=f"needs 7 ranks, but there are {ranks.size}"):
        ranks.call(lambda rank: rank.mesh(Layout(pp=7), "cpu"))
    assert ranks.call(lambda rank: rank.index) == 0


def test_calls_from_several_threads_take_turns(ranks):
    def echo(number):
        return ranks.call(lambda rank: world(rank).all_gather_objects(number))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(echo, range(40))) == [[number] * ranks.size for number in range(40)]


def test_one_rank_passes_exceptions_through_and_lives_on():
    with start_ranks(1) as ranks:
        error = KeyError("k")
        for raised in error, Refusal(error):
            with pytest.raises(KeyError) as caught:
                ranks.call(throw, raised)
            assert caught.value is error
    with pytest.raises(RuntimeError, match="closed"):
        ranks.call(id)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.float64])
def test_tensors_travel_by_value(workers, dtype):
    base = torch.linspace(-3, 3, 600_000).to(dtype).view(600, -1)
    tensors = [base, base[2, :5], base.T[:3], base[0, 0], base[:0], base[0, :1].expand(4)]
    for sent, back in zip(tensors, workers.call(lambda rank, value: value, tensors), strict=True):
        assert back.dtype == dtype and torch.equal(back.double(), sent.double())
    assert len(wire.dumps(base[2, :5])) < 500


def test_parameters_stay_parameters():
    layer = torch.nn.Linear(2, 3)
    copy = pickle.loads(wire.dumps(layer))
    assert copy.weight.requires_grad and torch.equal(copy.weight, layer.weight)


def test_code_from_a_users_files_reaches_the_workers(workers, tmp_path, monkeypatch):
    source = "class Thing:\n    def name(self):\n        return __name__\n"
    (tmp_path / "on_the_path.py").write_text(source)
    (tmp_path / "elsewhere.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    spec = importlib.util.spec_from_file_location("loaded_by_path", "elsewhere.py")
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[spec.name])
    for name in "on_the_path", "loaded_by_path":
        assert workers.call(lambda rank, thing: thing.name(), importlib.import_module(name).Thing()) == name
    assert workers.call(lambda rank: Path("elsewhere.py").read_text()) == source


def test_a_call_that_cannot_travel_is_refused(workers):
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    for argument, words in (threading.Lock(), "cannot be sent"), (Unreadable(), "no number"):
        with pytest.raises(ValueError, match=words):
            workers.call(lambda rank, value: None, argument)
    assert workers.call(lambda rank: rank.size) == 2


def test_warnings_of_rank_0_are_issued_in_the_caller(workers):
    for _ in range(2):
        with pytest.warns(FutureWarning) as caught:
            workers.call(lambda rank: warnings.warn(f"from {rank.index}", FutureWarning, stacklevel=1))
        assert [str(warning.message) for warning in caught] == ["from 0"]


def test_a_failing_on_note_interrupts_the_call(workers):
    def run_until_told(rank):
        rank.notify("started")
        while rank.index == 0 and not rank.interrupted():
            time.sleep(0.01)

    with pytest.raises(ZeroDivisionError):
        workers.call(run_until_told, on_note=lambda note: 1 / 0)
    assert not workers.call(lambda rank: rank.interrupted())


def test_the_timeout_does_not_limit_a_healthy_call(workers):
    def keep_rank_0_waiting(rank):
        group = world(rank)
        time.sleep(rank.index * (TIMEOUT + 0.5))
        return group.all_reduce(torch.ones(1)).item()

    assert workers.call(keep_rank_0_waiting) == 2


def test_workers_share_the_threads_and_import_little(workers):
    assert workers.call(lambda rank: os.environ["OMP_NUM_THREADS"]) == "2"
    modules = workers.call(lambda rank: set(sys.modules))
    assert "colorsys" in modules and not modules & {"transformers", "sympy", "torch._dynamo"}


def test_workers_listen_on_loopback_only(workers):
    workers.call(lambda rank: world(rank).group.size())
    sockets = [socket for pid in workers.pids for socket in psutil.Process(pid).net_connections()]
    assert sockets and all(ipaddress.ip_address(socket.laddr.ip).is_loopback for socket in sockets)


def test_a_fork_of_the_caller_leaves_the_workers_alone(workers):
    child = os.fork()
    if child == 0:
        workers.close()
        os._exit(0)
    os.waitpid(child, 0)
    assert workers.call(lambda rank: rank.size) == 2


def test_starts_and_closes_leave_nothing_behind():
    def holdings():
        gc.collect()
        me = psutil.Process()
        return set(me.children(recursive=True)), me.num_fds(), threading.active_count()

    before = holdings()
    for _ in range(50):
        Workers(2).close()
    forgotten = Workers(2)
    forgotten.call(lambda rank: world(rank).all_gather_objects(None))
    pids = forgotten.pids
    del forgotten
    assert holdings() == before
    assert not any(map(psutil.pid_exists, pids))


def test_a_script_needs_no_guard_and_no_torch_and_may_run_a_loop():
    script = """
import asyncio, sys
from parallel.launch import start_ranks
print("top level")
class Mine:
    value = 7
async def cell():
    print(ranks.call(lambda rank, mine: mine.value * rank.size, Mine()), "torch" in sys.modules, *ranks.pids)
ranks = start_ranks(2)
asyncio.run(cell())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    *words, first, second = done.stdout.split()
    assert (words, done.stderr) == (["top", "level", "14", "False"], "")
    assert not psutil.pid_exists(int(first)) and not psutil.pid_exists(int(second))


def test_sizes_and_timeouts_are_checked(monkeypatch):
    assert launched_size() is None
    for size, timeout, words in (0, 1, "not 0"), (2, -1, "not -1"), (2, float("nan"), "not nan"):
        with pytest.raises(ValueError, match=words):
            start_ranks(size, timeout=timeout)
    torchrun_variables = {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "localhost", "MASTER_PORT": "0"}
    for name, value in torchrun_variables.items():
        monkeypatch.setenv(name, value)
    assert launched_size() == 4
    assert start_ranks(1).pids == [os.getpid()]
    with pytest.raises(ValueError, match="needs 2 ranks.* 4"):
        start_ranks(2)
