"""Wherever a save is killed, a reader gets the old model, the new or an error, and a rerun mends it."""

import json
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import transformers

import zoo
from loaders.saving.export import optimizer_folder
from loaders.saving.shard_files import SHARD_BYTES
from tests.finetuning.support import RECORDS, log, write
from tests.support import characters
from tests.support.adapters import adapted
from tests.support.command import run_zoo
from tests.support.families import LLAMA, tiny
from tests.support.killed import distinct, killed_everywhere
from tests.support.tiny import new_folder, random_model, random_prompts, saved

pytestmark = pytest.mark.slow
IDS = random_prompts(11)[0]
SMALL_SHARDS = 150_000


@torch.no_grad()
def read(folder, auto=transformers.AutoModelForCausalLM):
    """The logits and the chat template that another tool gets, or None if it raises."""
    try:
        model = auto.from_pretrained(folder, local_files_only=True)
    except (OSError, ValueError):
        return None
    template = None
    if (folder / "tokenizer.json").exists():
        template = transformers.AutoTokenizer.from_pretrained(folder).chat_template
    return model(torch.tensor([IDS])).logits[0], template


def readings(folder):
    """What each tool that takes the folder for a model of its kind makes of it."""
    found = [read(folder)]
    if (folder / "adapter_config.json").exists():
        found.append(read(folder, peft.AutoPeftModelForCausalLM))
    return found


def same_logits(first, second):
    return torch.allclose(first, second, atol=1e-4)


def same(first, second):
    return same_logits(first[0], second[0]) and first[1] == second[1]


def assert_shows_one_of(folder, models, may_fail):
    for found in readings(folder):
        assert may_fail if found is None else any(same(found, model) for model in models), folder
    # Some tools take every safetensors file, unless an index says which. Those must be one whole set.
    if (folder / "config.json").exists() and not (folder / "model.safetensors.index.json").exists():
        names = [file.name for file in folder.glob("model*.safetensors")]
        counts = {int(name.partition("-of-")[2][:5] or 1) for name in names}
        assert counts <= {len(names)}, folder


def assert_is_finished(folder, unbroken):
    def kinds(root):
        """The names, without the random part that keeps one save's apart from another's."""
        return sorted(path.name[:10] for path in root.iterdir())

    assert all(same(found, read(unbroken)) for found in readings(folder)), folder
    assert kinds(folder) == kinds(unbroken), folder


def command(*arguments, shard_bytes=SHARD_BYTES, after_save=None):
    real = zoo.Model.save

    def save(model, folder, **options):
        writing = real(model, folder, shard_bytes=shard_bytes, **options)
        if writing:
            # Beside the next step's log, the operations would come in another order at each kill.
            writing.result()
        if after_save:
            after_save(folder)
        return writing

    with mock.patch.object(zoo.Model, "save", save):
        status, _, err = run_zoo(*arguments)
    assert status == 0, err


def train(base, data, options, folder, **saving):
    steps = ["--steps", 2, "--save-every", 1, "--batch-size", 2, "--lr", 0.01]
    command(
        "train", base, data, "--output", folder, "--resume", "--device", "cpu", *steps, *options, **saving
    )


def export(base, folder, **saving):
    command("export", base, folder, **saving)


def save(source, lora, shard_bytes, folder):
    with zoo.load(source, lora=lora, device="cpu") as model:
        model.save(folder, shard_bytes=shard_bytes, overwrite=True)


@pytest.mark.parametrize(
    ("options", "shard_bytes"),
    [
        pytest.param([], SHARD_BYTES, id="single"),
        pytest.param([], SMALL_SHARDS, id="sharded"),
        pytest.param(["--lora", 2], SHARD_BYTES, id="lora"),
    ],
)
def test_a_killed_run_resumes_to_the_unbroken_one(tmp_path, record_property, options, shard_bytes):
    data, unbroken, models = write(tmp_path / "data.jsonl", RECORDS), tmp_path / "unbroken", []
    program = partial(train, characters.folder(), data, options, shard_bytes=shard_bytes)
    program(unbroken, after_save=lambda folder: models.append(read(folder)))
    assert len(models) == 2 and not same(*models)
    killed, has_been_readable = killed_everywhere(program, tmp_path / "killed"), False
    record_property("kills", len(killed))
    for folder in distinct(killed):
        # A later save changes only weights, so it never leaves the folder unreadable.
        assert_shows_one_of(folder, models, may_fail=not has_been_readable)
        has_been_readable = read(folder) is not None
        program(folder)
        assert_is_finished(folder, unbroken)
        assert [step["loss"] for step in log(folder)] == pytest.approx(
            [step["loss"] for step in log(unbroken)]
        )
        assert json.loads((optimizer_folder(folder) / "optimizer.json").read_text())["steps"] == 2
    assert has_been_readable


@pytest.mark.parametrize("shard_bytes", [pytest.param(SHARD_BYTES, marks=pytest.mark.ci), SMALL_SHARDS])
def test_a_killed_export_runs_again(tmp_path, record_property, shard_bytes):
    program = partial(export, characters.folder(), shard_bytes=shard_bytes)
    killed = killed_everywhere(program, tmp_path / "killed")
    record_property("kills", len(killed))
    for folder in distinct(killed):
        assert_shows_one_of(folder, [read(characters.folder())], may_fail=True)
        program(folder)
        assert_is_finished(folder, tmp_path / "killed/unbroken/out")
    assert len(killed) > 10


def other_model(shard_size="1GB", pickled=False):
    """Its weights would load with the config and the template of `characters.folder()`, to other results."""
    other = saved(random_model("llama", seed=1, **LLAMA | {"rms_norm_eps": 0.1}), max_shard_size=shard_size)
    transformers.AutoTokenizer.from_pretrained(characters.folder("another")).save_pretrained(other.folder)
    if pickled:
        torch.save(random_model("llama", seed=2, **LLAMA).state_dict(), other.folder / "pytorch_model.bin")
    return other.folder


def other_weights(shard_bytes):
    """A save that differs from one of `characters.folder()` in its weights alone."""
    with zoo.load(characters.folder(), device="cpu") as model:
        model.update_weights({"model.norm.weight": torch.ones(48)})
        model.save(folder := new_folder(), shard_bytes=shard_bytes)
    return folder


def other_adapter():
    return adapted(tiny("llama"), target_modules=["q_proj"]).folder


LORA = {"r": 3, "lora_alpha": 30, "target_modules": ["q_proj"], "init_lora_weights": False}


@pytest.mark.parametrize(
    ("earlier", "lora", "shard_bytes", "may_fail"),
    [
        pytest.param(other_model, None, SMALL_SHARDS, True, id="shards-over-file", marks=pytest.mark.ci),
        pytest.param(partial(other_model, "150KB"), None, SHARD_BYTES, True, id="file-over-shards"),
        pytest.param(partial(other_model, pickled=True), None, SHARD_BYTES, True, id="over-two-formats"),
        pytest.param(partial(other_weights, SHARD_BYTES), None, SMALL_SHARDS, False, id="weights-to-shards"),
        pytest.param(partial(other_weights, SMALL_SHARDS), None, SHARD_BYTES, False, id="weights-to-file"),
        pytest.param(other_adapter, None, SHARD_BYTES, True, id="model-over-adapter"),
        pytest.param(other_model, LORA, SHARD_BYTES, True, id="adapter-over-model"),
        pytest.param(other_adapter, LORA, SHARD_BYTES, True, id="adapter-over-adapter"),
    ],
)
def test_a_killed_save_never_shows_parts_of_two_models(
    tmp_path, record_property, earlier, lora, shard_bytes, may_fail
):
    program, old = partial(save, characters.folder(), lora, shard_bytes), earlier()
    killed, unbroken = killed_everywhere(program, tmp_path / "killed", old), tmp_path / "killed/unbroken/out"
    record_property("kills", len(killed))
    models, is_new = [read(old), read(unbroken)], []
    for folder in distinct(killed):
        assert_shows_one_of(folder, models, may_fail)
        with zoo.load(folder, device="cpu") as model:
            logits = model.logits([IDS])[0]
        is_new.append(same_logits(logits, models[1][0]))
        assert is_new[-1] != same_logits(logits, models[0][0]), folder
        program(folder)
        assert_is_finished(folder, unbroken)
    assert is_new == sorted(is_new) and set(is_new) == {False, True}
