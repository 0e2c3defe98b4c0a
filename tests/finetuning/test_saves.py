"""The saves of `zoo train`: in the background, kept by --keep, and at SIGTERM."""

import os
import shutil
import signal
from concurrent import futures
from unittest import mock

import psutil
import pytest
import torch
import transformers

import zoo
from tests.finetuning.support import RECORDS, log, train, write
from tests.support.characters import folder
from tests.support.hindered_saves import fill_the_disk, hindered
from tests.support.killed import killed_everywhere
from tests.support.one_host import started
from zoo.finetuning.kept_saves import KeptSaves

OPTIONS = ["--steps", 4, "--batch-size", 2, "--resume"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "data.jsonl", RECORDS)


@pytest.fixture(scope="module")
def unbroken(data):
    output = data.with_name("unbroken")
    assert train(data, output, *OPTIONS, "--save-every", 1, "--keep", 2)[0] == 0
    return output


@pytest.fixture
def output(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "out")


def kept(output):
    return sorted(path.name for path in output.glob("*step-*"))


def assert_same_run(output, expected):
    assert log(output) == log(expected)
    found, wanted = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (output, expected))
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_a_kept_save_is_a_whole_run_that_resumes_to_the_same_end(data, output, unbroken):
    def kinds(root):
        names = [name for name in os.listdir(root) if not name.startswith((".", "step-", "tensorboard"))]
        return sorted(name.partition("-")[0] for name in names)

    assert kept(output) == ["step-2", "step-3"]
    assert kinds(output / "step-2") == kinds(output)
    assert log(output / "step-2") == log(output)[:2]
    assert train(data, output / "step-2", *OPTIONS)[0] == 0
    assert_same_run(output / "step-2", unbroken)

    # That folder is a run of its own now, and so no longer among those that may be dropped.
    assert train(data, output, *OPTIONS, "--steps", 5, "--keep", 1)[0] == 0
    assert kept(output) == ["step-2", "step-4"]


def test_keeping_deletes_only_what_it_wrote(data, output):
    (output / "step-2/scores.txt").write_text("mine")
    shutil.copytree(output / "step-3", output / "step-1")
    (output / "step-4").mkdir()
    (output / "step-4/notes.txt").write_text("mine too")
    assert train(data, output, *OPTIONS, "--steps", 5, "--keep", 1)[0] == 0
    assert kept(output) == ["step-1", "step-2", "step-4", "step-4-2"]
    assert os.listdir(output / "step-2") == ["scores.txt"] and os.listdir(output / "step-4") == ["notes.txt"]
    assert len(log(output / "step-1")) == 3 and len(log(output / "step-4-2")) == 4


def test_another_runs_saves_stay_and_links_are_not_needed(output):
    write(output / "losses.jsonl", [{"step": step, "loss": 1.0} for step in range(1, 5)])
    saves = KeptSaves(output, 1)
    with mock.patch("os.link", side_effect=PermissionError):
        saves.keep(4)
    saves.drop_old(5)
    assert kept(output) == ["step-2", "step-3", "step-4"]
    assert (output / "step-4/model.safetensors").read_bytes() == (output / "model.safetensors").read_bytes()


def keep_and_drop(output):
    saves = KeptSaves(output, 2)
    saves.keep(4)
    saves.drop_old(5)


@pytest.mark.slow
def test_a_kill_while_keeping_leaves_only_whole_saves(unbroken, tmp_path):
    def files(root):
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    killed = killed_everywhere(keep_and_drop, tmp_path / "killed", unbroken)
    finished = tmp_path / "killed/unbroken/out"
    whole = {name: files(unbroken / name) for name in ("step-2", "step-3")}
    whole["step-4"] = files(finished / "step-4")
    assert len(killed) > 20 and kept(finished) == ["step-3", "step-4"]
    for output in killed:
        assert len(list(output.glob("step-*"))) >= 2
        assert all(files(path).keys() == whole[path.name].keys() for path in output.glob("step-*"))
        keep_and_drop(output)
        assert files(output).keys() == files(finished).keys()


def test_a_save_that_fails_in_the_background_ends_the_run_with_its_error(data, tmp_path):
    real = zoo.Model.save

    def fail_second_save(model, *arguments, **options):
        if len(log(tmp_path)) != 2:
            return real(model, *arguments, **options)
        with hindered(model, victim=0, blow=fill_the_disk):
            writing = real(model, *arguments, **options)
            futures.wait([writing])
        return writing

    with mock.patch.object(zoo.Model, "save", fail_second_save):
        status, _, err = train(data, tmp_path, *OPTIONS, "--save-every", 1, "--keep", 1)
    assert status == 1 and "No space left" in err and len(log(tmp_path)) == 2
    status, _, err = train(data, tmp_path, *OPTIONS, "--keep", 1)
    assert status == 0 and err.startswith("step 2/4") and kept(tmp_path) == ["step-1"]


@pytest.mark.parametrize("save_every", [2, 3])
def test_sigterm_within_a_step_saves_after_it(data, tmp_path, unbroken, save_every):
    real = zoo.Model.forward_backward

    def signalled(model, *arguments, **options):
        if len(log(tmp_path)) == 1:
            signal.raise_signal(signal.SIGTERM)
        return real(model, *arguments, **options)

    usual_handler = signal.getsignal(signal.SIGTERM)
    with mock.patch.object(zoo.Model, "forward_backward", signalled):
        status, out, _ = train(data, tmp_path, *OPTIONS, "--save-every", save_every)
    assert status == 143 and "holds step 2 of 4" in out
    assert signal.getsignal(signal.SIGTERM) is usual_handler
    status, _, err = train(data, tmp_path, *OPTIONS)
    assert status == 0 and err.startswith("step 3/4")
    assert_same_run(tmp_path, unbroken)


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [pytest.param([], id="workers", marks=pytest.mark.ci), pytest.param(TORCHRUN, id="torchrun")]
)
def test_sigterm_to_every_process_of_a_job_saves_it(data, tmp_path, load, monkeypatch, launcher):
    options = ["--steps", 40, "--batch-size", 3, "--dp", 2, "--resume"]
    output = tmp_path / "out"
    command = ["-m", "zoo", "train", folder(), data, "--output", output, "--device", "cpu", "--lr", 0.01]
    with started(*launcher, *command, *options) as process:
        for line in process.stdout:
            if line.startswith("step 2/"):
                break
        job = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for member in reversed(job):
            member.terminate()
        printed, _ = process.communicate(timeout=120)
    assert len(job) >= 3 and not psutil.wait_procs(job, timeout=5)[1]
    steps = len(log(output))
    assert f"holds step {steps} of 40" in printed and (launcher or process.returncode == 143), printed

    monkeypatch.setattr("zoo.finetuning.run.load", load)
    status, _, err = train(data, output, *options)
    assert status == 0 and err.startswith(f"step {steps + 1}/40")
    assert train(data, tmp_path / "unbroken", *options)[0] == 0
    losses, expected = ([step["loss"] for step in log(path)] for path in (output, tmp_path / "unbroken"))
    # Under torchrun the replicas divide a batch in another way, so its sums are rounded differently.
    assert losses == (pytest.approx(expected, rel=1e-3) if launcher else expected)
