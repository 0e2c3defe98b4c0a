"""Ranks that die, raise or stop in the middle of real work."""

import os
import signal
import time

import psutil
import pytest

import zoo
from parallel.launch import Workers
from tests.conftest import PRELOAD
from tests.support.families import tiny
from tests.support.matrix import run
from tests.support.on_ranks import plant
from tests.support.tiny import assert_close, random_prompts

IDS = random_prompts(20)[0]
# For each phase, a method that every rank calls several times in it.
PHASES = {
    "load": "loaders.tensors.files:SafetensorsFile.read",
    "generation": "zoo.engine.runner:Runner._step",
    "training": "zoo.blocks.layer:Residual.forward",
    "save": "loaders.saving.parts:SavedPart.stored_values",
}
BLOWS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "division by zero": lambda: 1 / 0,
    "SIGSTOP": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}
# Each needs new workers, so the quick tests kill another rank in each phase.
KILLS = [
    run(phase, victim, "SIGKILL", quick=victim == index)
    for index, phase in enumerate(PHASES)
    for victim in range(4)
]


def work(pool, folder, phase, arm):
    if phase == "load":
        arm()
    model = zoo.load(tiny("llama").folder, 2, 2, device="cpu", trainable=phase == "training", _workers=pool)
    model.save(folder, shard_bytes=30_000)
    model.update_weights({"model.norm.weight": model.get_weight("model.norm.weight") * 2})
    arm()
    if phase == "generation":
        model.generate([IDS] * 3, max_tokens=50)
    elif phase == "training":
        model.forward_backward([{"input_ids": IDS, "labels": IDS}] * 4, microbatch_tokens=20)
    else:
        model.save(folder, shard_bytes=30_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "victim", "blow"),
    [
        *KILLS,
        ("generation", 2, "division by zero"),
        ("save", 1, "SIGSTOP"),
    ],
)
def test_a_fault_is_named_in_time_and_leaves_no_worker_or_damage(load, tmp_path, phase, victim, blow):
    clock = tmp_path / "clock"
    folder = tmp_path / "saved"
    stopped = blow == "SIGSTOP"
    preload = PRELOAD if phase == "training" else ["zoo.rank.runtime"]
    with Workers(4, preload=preload, timeout=4 if stopped else 600) as pool:
        pids = pool.pids
        with pytest.raises(RuntimeError, match=f"rank {victim}.*{'' if stopped else blow}"):
            work(pool, folder, phase, lambda: pool.call(plant, victim, PHASES[phase], BLOWS[blow], clock))
        assert time.time() - clock.stat().st_mtime < 10
        assert not any(map(psutil.pid_exists, pids))
    if phase != "load":
        assert_close(load(folder).logits([IDS])[0], tiny("llama").logits(IDS))
