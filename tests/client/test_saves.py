"""Saves that all ranks write, at once or in the background."""

import gc
import json
import os
import re
import subprocess
import sys
import threading
from concurrent import futures
from pathlib import Path

import pytest
import torch
import transformers

import zoo
from loaders.saving.export import optimizer_folder
from parallel.launch import Workers
from tests.conftest import PRELOAD
from tests.support.families import tiny
from tests.support.hindered_saves import die, fill_the_disk, hindered
from tests.support.hosts import hosts  # noqa: F401
from tests.support.stored import stored_tensors
from tests.support.tiny import assert_close, random_prompts
from tests.training.support import labelled

IDS = random_prompts(20)[0]
ADAM = {"lr": 1e-2, "eps": 1e-3}
NORM = "model.norm.weight"
SLOW = pytest.mark.slow
CI = [pytest.mark.slow, pytest.mark.ci]
ROOT = Path(__file__).parents[2]


def step(model, optimizer, seed=0):
    loss = model.forward_backward(labelled(9, 17, 4, seed=seed))
    optimizer.step()
    return loss


def contents(folder):
    state = optimizer_folder(folder)
    manifest = json.loads((state / "optimizer.json").read_text())
    return stored_tensors(folder) | stored_tensors(state) | {"steps": torch.tensor(manifest["steps"])}


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("case", "before", "after"),
    [
        ("mixtral", {"dp": 3, "expert_parallel": 3}, {"tp": 2, "cp": 2, "expert_parallel": 4}),
        pytest.param("gpt_oss", {"tp": 2, "dp": 2, "expert_parallel": 4}, {"cp": 3}, marks=CI),
        pytest.param("gpt2", {"cp": 3}, {"pp": 2, "dp": 2}, marks=CI),
        pytest.param("qwen3_moe", {"tp": 4, "expert_parallel": 2}, {"tp": 3}, marks=SLOW),
        pytest.param("llama/tied-biased", {"pp": 2, "cp": 2}, {"tp": 2, "dp": 2}, marks=SLOW),
        pytest.param(
            "phi3", {"tp": 3, "offload": ["optimizer"]}, {"dp": 2, "offload": ["optimizer"]}, marks=SLOW
        ),
        pytest.param("deepseek_v3", {"dp": 4, "expert_parallel": 2}, {"tp": 3}, marks=SLOW),
    ],
)
def test_a_save_at_one_layout_opens_in_transformers_and_resumes_at_another(
    load, tmp_path, case, before, after
):
    unbroken = load(tiny(case).folder, trainable=True)
    unbroken_optimizer = unbroken.optimizer(**ADAM)
    step(unbroken, unbroken_optimizer)
    unbroken.save(tmp_path / "alone", optimizer=unbroken_optimizer)

    folder = tmp_path / "split"
    model = load(tiny(case).folder, trainable=True, **before)
    optimizer = model.optimizer(**ADAM)
    step(model, optimizer)
    model.save(folder, optimizer=optimizer, shard_bytes=60_000)
    assert_close(contents(folder), contents(tmp_path / "alone"))
    weights = stored_tensors(folder)
    assert_same_bits({name: model.get_weight(name) for name in weights}, weights)
    opened = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert_close(opened(torch.tensor([IDS])).logits[0], unbroken.logits([IDS])[0])

    resumed = load(folder, trainable=True, **after)
    optimizer = resumed.optimizer(**ADAM, resume=folder)
    losses = [step(resumed, optimizer, seed) for seed in (1, 2)]
    assert_close(losses, [step(unbroken, unbroken_optimizer, seed) for seed in (1, 2)])


@pytest.mark.parametrize(
    "layout",
    [{"dp": 3, "expert_parallel": 3}, pytest.param({"tp": 4, "expert_parallel": 2}, marks=SLOW)],
)
def test_experts_are_saved_from_whichever_replica_has_them(load, tmp_path, layout):
    load(tiny("mixtral").folder, **layout).save(tmp_path)
    assert_same_bits(stored_tensors(tmp_path), stored_tensors(tiny("mixtral").folder))


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"tp": 2, "dp": 2}, marks=CI),
        pytest.param({"dp": 3, "expert_parallel": 3}, marks=SLOW),
    ],
)
@pytest.mark.parametrize("merge", [False, True])
def test_an_adapter_is_saved_as_one_rank_saves_it(load, tmp_path, layout, merge):
    targets = {"target_modules": ["q_proj", "o_proj"], "modules_to_save": ["norm"]}
    experts = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    lora = {"r": 2, "init_lora_weights": False} | targets | experts
    load(tiny("gpt_oss").folder, lora=lora, trainable=True).save(tmp_path / "alone", merge=merge)
    split = load(tiny("gpt_oss").folder, lora=lora, trainable=True, **layout)
    split.save(tmp_path / "split", merge=merge, wait=False).result()
    assert_close(stored_tensors(tmp_path / "split"), stored_tensors(tmp_path / "alone"))


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dp": 2}])
def test_steps_during_a_save_do_not_change_what_it_writes(load, tmp_path, layout):
    model = load(tiny("llama").folder, trainable=True, **layout)
    optimizer = model.optimizer(**ADAM)
    step(model, optimizer)
    model.save(tmp_path / "blocking", optimizer=optimizer)
    with hindered(model, gate=tmp_path / "gate"):
        future = model.save(tmp_path / "background", optimizer=optimizer, wait=False)
        step(model, optimizer, seed=1)
        model.update_weights({NORM: torch.zeros(48)})
        assert not future.done() and not future.cancel()
    assert future.result(timeout=60) is None
    assert_same_bits(contents(tmp_path / "background"), contents(tmp_path / "blocking"))


@pytest.mark.parametrize("tp", [1, 2])
def test_the_next_save_and_close_wait(load, tmp_path, tp):
    model = load(tiny("llama").folder, tp)
    first = model.save(tmp_path, wait=False)
    model.update_weights({NORM: torch.zeros(48)})
    second = model.save(tmp_path, wait=False)
    assert first.done()
    model.close()
    assert second.done() and not stored_tensors(tmp_path)[NORM].any()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("tp", [1, 2])
def test_a_full_disk_is_told_once_and_leaves_the_old_folder(load, tmp_path, tp):
    model = load(tiny("llama").folder, tp)
    model.save(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    model.update_weights({NORM: torch.zeros(48)})
    full_disk = f"No space left.*{re.escape(str(tmp_path))}"
    with hindered(model, victim=tp - 1, blow=fill_the_disk):
        with pytest.raises(OSError, match=full_disk):
            model.save(tmp_path)
        with pytest.raises(OSError, match=full_disk):
            model.save(tmp_path, wait=False).result()
        model.save(tmp_path, wait=False)  # the failure before was seen, but this one is not
        with pytest.raises(OSError, match="wait=False"):
            model.save(tmp_path / "next")
        unseen = model.save(tmp_path, wait=False)
        futures.wait([unseen])
    with pytest.raises(OSError, match=full_disk):
        model.close()
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_failure_is_told_even_if_the_model_is_only_dropped(tmp_path):
    model = zoo.load(tiny("llama").folder, device="cpu")
    with hindered(model, victim=0, blow=fill_the_disk):
        futures.wait([model.save(tmp_path, wait=False)])
    for thread in threading.enumerate():
        if thread.name.startswith(("zoo-save", "zoo-job")):
            thread.join()
    with pytest.warns(RuntimeWarning, match="wait=False failed.*No space"):
        del model
        gc.collect()


def test_a_refusal_does_not_wait_for_the_future(load, tmp_path):
    load(tiny("gpt2").folder).save(tmp_path)
    with pytest.raises(ValueError, match="overwrite=True"):
        load(tiny("llama").folder, 2).save(tmp_path, wait=False)


@SLOW
@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.ci), 1])
def test_a_worker_that_is_killed_in_the_background_fails_the_future(load, tmp_path, victim):
    folder = tmp_path / "saved"
    with Workers(2, preload=PRELOAD) as pool:
        model = zoo.load(tiny("llama").folder, 2, device="cpu", _workers=pool)
        model.save(folder)
        model.update_weights({NORM: torch.zeros(48)})
        with hindered(model, tmp_path / "gate", victim, die):
            future = model.save(folder, wait=False)
            (tmp_path / "gate").touch()
            with pytest.raises(RuntimeError, match=f"rank {victim}.*SIGKILL"):
                future.result(timeout=60)
    reopened = load(folder)
    assert_close(reopened.logits([IDS])[0], tiny("llama").logits(IDS))
    reopened.save(folder)
    assert not list(folder.glob(".*"))


@SLOW
def test_a_program_that_ends_without_closing_finishes_its_save(tmp_path):
    program = (
        "import sys, zoo\n"
        "zoo.load(sys.argv[1], tp=2, device='cpu').save(sys.argv[2], shard_bytes=1, wait=False)"
    )
    subprocess.run([sys.executable, "-c", program, tiny("llama").folder, tmp_path], check=True, cwd=ROOT)
    assert_same_bits(stored_tensors(tmp_path), stored_tensors(tiny("llama").folder))


def megabytes(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.filterwarnings("ignore:.*weights are random")
def test_no_rank_holds_more_than_its_share(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed memory leaves the process
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 12, "vocab_size": 64}
    config = sizes | {"num_attention_heads": 4, "num_key_value_heads": 4}
    whole = 12 * (4 * 512 * 512 + 3 * 512 * 1024) * 4 / 2**20

    def peak(call):
        for pid in model.pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        before = {pid: megabytes(pid, "VmRSS") for pid in model.pids}
        call()
        return max(megabytes(pid, "VmHWM") - before[pid] for pid in model.pids)

    with zoo.load("llama", tp=2, dp=2, config=config, trainable=True, dtype="float32", device="cpu") as model:
        optimizer = model.optimizer(torch.optim.SGD, lr=0.01, momentum=0.9)
        samples = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 2
        model.forward_backward(samples)
        assert peak(lambda: model.get_gradient(NORM)) < whole / 10
        optimizer.step()
        assert peak(lambda: model.get_weight(NORM)) < whole / 10
        assert peak(lambda: model.save(tmp_path, optimizer=optimizer)) < whole / 5
        # A snapshot has a quarter of the weights and of their momentum.
        assert peak(lambda: model.save(tmp_path, optimizer=optimizer, wait=False).result()) < whole * 0.7


@pytest.mark.slow
@pytest.mark.ci
def test_hosts_without_a_shared_disk(hosts, load, tmp_path):  # noqa: F811
    """Ranks 0 and 1 share a disk. Rank 2 has another at the same path."""
    disk = tmp_path / "disk"
    disk.mkdir()
    program = [sys.executable, "-m", "tests.client.saves_program", tiny("mixtral").folder, disk, tmp_path]
    on_another_disk = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', disk]
    processes = []
    for rank, command in enumerate([program, program, [*on_another_disk, *program]]):
        variables = hosts.variables(rank, 3) | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
        processes.append(hosts.start(rank // 2, *command, env=os.environ | variables))
    for process, status in zip(processes, [0, 0, -9], strict=True):
        printed = process.communicate(timeout=200)[0]
        assert process.returncode == status, printed

    model = load(tiny("mixtral").folder, trainable=True)
    optimizer = model.optimizer(**ADAM)
    model.forward_backward([{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8]}] * 3)
    optimizer.step()
    model.save(tmp_path / "alone", optimizer=optimizer)
    for name in "blocking", "background", "led":
        assert_close(contents(disk / name), contents(tmp_path / "alone"))
