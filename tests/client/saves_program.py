"""Runs as three launched ranks, of which the last sees another disk at `disk`. See test_saves.py."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest

import zoo
from loaders.saving.scratch import Filler
from tests.support.hindered_saves import die, hinder, restore

RANK = int(os.environ["RANK"])
ADAM = {"lr": 1e-2, "eps": 1e-3}
SAMPLES = [{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8]}] * 3


def count_writes():
    """A list that gets the size of each of this rank's writes."""
    sizes = []
    write = Filler.write

    def counting_write(self, position, data):
        write(self, position, data)
        sizes.append(len(data))

    Filler.write = counting_write
    return sizes


def main(source, disk, shared):
    model = zoo.load(source, dp=3, expert_parallel=3, trainable=True, device="cpu")
    runtime = model._client.local_runtime
    optimizer = model.optimizer(**ADAM)
    model.forward_backward(SAMPLES)
    optimizer.step()

    sizes = count_writes()
    model.save(disk / "blocking", optimizer=optimizer)
    assert (sum(sizes) > 1) == (RANK < 2)
    restore(runtime)
    if RANK == 0:
        model.save(disk / "led", optimizer=optimizer, wait=False)
    model.follow()

    with pytest.raises(OSError, match="host of rank 2, lacks.*copy that whole folder"):
        model.optimizer(**ADAM, resume=disk / "blocking")
    if RANK == 0:
        shutil.copytree(disk / "blocking", shared / "copy")
    model.evaluate(SAMPLES)  # which no rank leaves before rank 0 has come
    if RANK == 2:
        shutil.copytree(shared / "copy", disk / "blocking")
    optimizer = model.optimizer(**ADAM, resume=disk / "blocking")
    assert optimizer.steps == 1

    future = model.save(disk / "background", optimizer=optimizer, shard_bytes=1, wait=False)
    for _ in range(3):
        model.forward_backward(SAMPLES)
        optimizer.step()
    future.result()
    assert RANK < 2 or [path.name for path in disk.iterdir()] == ["blocking"]

    # No rank is in a call when this one dies.
    hinder(runtime, gate=shared / "gate", victim=2, blow=die)
    future = model.save(shared / "copy", optimizer=optimizer, wait=False)
    if RANK == 2:
        time.sleep(1)
        (shared / "gate").touch()
    with pytest.raises(RuntimeError, match="rank 2"):
        future.result(timeout=60)
    model.close()


main(*map(Path, sys.argv[1:]))
