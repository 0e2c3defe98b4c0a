"""Ranks with a GPU each: how they choose it, fail and exit."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import zoo
from tests.support import on_gpus
from tests.support.families import tiny

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def two_gpus(gpus):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")


def test_torchrun(gpus):
    """The stand-in raises where NCCL would wait for a graph, and that happens in a thread or at exit."""
    steps = ["chosen_gpus", "updates", "fails", "gets_stuck", "exits_without_closing"]
    steps = ["one_visible_gpu", *steps] if gpus.machine else steps
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    program = ["--local-addr=127.0.0.1", "-m", "tests.parallel.gpu_program", tiny("llama").folder]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, *program, *steps],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings | {"ON_THE_STAND_IN": "1" if gpus.machine else ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and done.stdout.count("] passed") == 2 * len(steps), done.stdout
    assert "NCCL would wait" not in done.stdout


def test_workers_report_a_stuck_collective_within_the_timeout(gpus):
    with zoo.load(tiny("llama").folder, 2, device="cuda", cache_bytes=2**24, timeout=4) as model:
        start = time.monotonic()
        with pytest.raises(RuntimeError, match="GPU of rank 0 waited for other ranks"):
            model._client.call(on_gpus.leave_the_others_waiting)
        assert 3 < time.monotonic() - start < 12
