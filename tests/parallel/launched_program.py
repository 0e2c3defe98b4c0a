"""What each launched rank runs for test_launched.py: the steps named on the command line."""

import gc
import os
import signal
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from parallel.communicator import Refusal
from parallel.launch import launched_size, start_ranks
from parallel.mesh import Layout
from parallel.transport.host import SharedCommunicator
from tests.parallel.support import CHECKS

ME = int(os.environ["RANK"])
SIZE = int(os.environ["WORLD_SIZE"])
TIMEOUT = 3


def say(line):
    os.write(1, f"[{ME}] {line}\n".encode())


def world(rank):
    return rank.mesh(Layout(tp=rank.size), "cpu").world


def total(rank, value=None):
    return world(rank).all_reduce(torch.tensor([rank.index + 1.0])).item()


def refuse(rank):
    raise Refusal(KeyError("no"))


def calls():
    with pytest.raises(ValueError, match=f"needs 9 ranks.* {SIZE}"):
        start_ranks(9)
    with start_ranks(SIZE) as ranks:
        assert launched_size() == SIZE and ranks.local.index == ME and ranks.pids[ME] == os.getpid()
        assert torch.equal(ranks.call(lambda rank: torch.full([200_000], rank.index)), torch.zeros(200_000))
        notes = []
        ranks.call(lambda rank: rank.notify("note"), on_note=notes.append)
        assert notes == ["note"] * (ME == 0)
        with pytest.raises(KeyError):
            ranks.call(refuse)
        with pytest.raises(ValueError, match="rank 1 called refuse where rank 0 called total"):
            ranks.call(refuse if ME == 1 else total)
        with pytest.raises(ValueError, match="rank 1 called total with different arguments"):
            ranks.call(total, torch.tensor([ME == 1]))
        assert ranks.call(total, {"a", "b", "c", object, lambda: ME}) == sum(range(SIZE + 1))


def follows():
    """Ctrl-C takes the others out of `follow` while rank 0 still leads."""

    def interrupt_followers(rank):
        if rank.index != 0:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.5)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_ranks(SIZE) as ranks:
        if ME == 0:
            with pytest.raises(ValueError, match="cannot be sent to the ranks that follow"):
                ranks.call(total, threading.Lock())
            with pytest.raises(KeyError):
                ranks.call(refuse)
            ranks.call(interrupt_followers)
            assert ranks.call(total) == sum(range(SIZE + 1))
        else:
            with pytest.raises(KeyboardInterrupt):
                ranks.follow()
            with pytest.raises(ValueError, match="must call follow"):
                ranks.call(total)
        assert ranks.follow(farewell=ME + 7) == 7
        assert ranks.call(total) == sum(range(SIZE + 1))


def groups():
    """Models on overlapping groups, whose members have made unequal numbers of groups."""
    models = []
    for members in [0, 1], [1, 2], [1, 2]:
        group = dist.new_group(members)
        if ME in members:
            models.append(start_ranks(2, group=group))
        else:
            with pytest.raises(ValueError, match=f"rank {ME} is not a member"):
                start_ranks(2, group=group)
    for ranks in models:
        assert ranks.call(total) == 3
        assert ranks.call(lambda rank: world(rank).all_reduce(torch.tensor(4)).item()) == 8
        ranks.close()


def leaks():
    def cycle():
        with start_ranks(SIZE) as ranks:
            ranks.call(lambda rank: world(rank).group.size())
        gc.collect()
        return psutil.Process().num_fds(), threading.active_count()

    before = cycle()
    # The store's server may live in this process, and closes its ends of connections when it gets to them.
    assert any(cycle() <= before for _ in range(3))


def raises():
    def fail(rank, wait):
        group = world(rank)
        if rank.index == 1:
            raise OSError("disk on fire")
        wait(group)

    for wait in lambda group: group.fetch(1), lambda group: group.all_reduce(torch.tensor(1)):
        ranks = start_ranks(SIZE)
        ranks.call(lambda rank: world(rank).group.size())
        with pytest.raises(RuntimeError, match="(?s)rank 1 raised OSError: disk on fire.*Traceback"):
            ranks.call(fail, wait)
        with pytest.raises(RuntimeError, match="closed after rank 1"):
            ranks.call(total)


def leaves():
    with start_ranks(SIZE) as ranks:
        if ME != 2:
            with pytest.raises(RuntimeError, match="rank 2 has closed"):
                ranks.call(total)


def stops():
    ranks = start_ranks(SIZE, timeout=TIMEOUT)
    with pytest.raises(RuntimeError, match=f"rank 2 did not respond within the timeout of {TIMEOUT} s"):
        ranks.call(lambda rank: signal.raise_signal(signal.SIGSTOP) if rank.index == 2 else None)
    if ME == 0:
        os.kill(ranks.pids[2], signal.SIGCONT)


def two_hosts():
    def check(rank):
        mesh = rank.mesh(Layout(tp=2, pp=2), "cpu")
        for operations in CHECKS:
            operations(mesh.world)
        time.sleep(TIMEOUT + 0.5 if rank.index == 3 else 0)
        mesh.pp.all_gather_objects(mesh.pp.all_reduce(torch.ones(1)))
        return [isinstance(group, SharedCommunicator) for group in (mesh.tp, mesh.pp, mesh.world)]

    with start_ranks(SIZE, timeout=TIMEOUT) as ranks:
        with pytest.raises(ValueError, match="result cannot be sent.*object.*ZOO_CLUSTER_KEY"):
            ranks.call(lambda rank: object())
        assert ranks.call(check) == [True, False, False]


def work_until_lost(timeout=TIMEOUT):
    def work(rank):
        total(rank)
        say("working")
        while True:
            world(rank).all_gather_objects(torch.ones(100_000))

    with pytest.raises(RuntimeError) as caught:
        start_ranks(SIZE, timeout=timeout).call(work)
    say(f"error: {caught.value}")


def work_patiently_until_lost():
    work_until_lost(timeout=600)


def own_world():
    dist.init_process_group("gloo")


if __name__ == "__main__":
    for step in sys.argv[1:]:
        globals()[step]()
        say(f"passed {step}")
