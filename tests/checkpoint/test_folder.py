"""A load sees one checkpoint and then needs it no more, and a save leaves one model in its folder."""

import itertools
import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from loaders.errors import CheckpointError
from loaders.saving.export import optimizer_folder
from tests.support.adapters import adapted
from tests.support.encoders import TEXTS, mean_pooling, old_folder, with_tokenizer
from tests.support.families import LLAMA, tiny
from tests.support.quantized import RECIPES, quantized
from tests.support.tiny import assert_close, random_model, random_prompts, saved
from tests.support.vocabularies import write_sentencepiece

IDS = random_prompts(11)[0]
DENSE = ("Dense", {"in_features": 48, "out_features": 8})


@pytest.fixture(scope="module")
def other():
    """The shapes of `tiny("llama")`, so that a mix of the two would load, with another config and weights."""
    return saved(random_model("llama", seed=1, **LLAMA | {"rms_norm_eps": 0.1}))


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def tensors(folder):
    return load_file(folder / "model.safetensors")


def assert_is_one_of(model, *references):
    logits = model.logits([IDS])[0]
    assert any(torch.allclose(logits, reference.logits(IDS), atol=1e-4) for reference in references)


@pytest.mark.parametrize("shard_bytes", [60_000, 10**9])
def test_a_save_at_any_moment_of_a_load_gives_one_model_or_an_error(
    load, tmp_path, monkeypatch, other, shard_bytes
):
    first, second, stat = load(tiny("llama").folder), load(other.folder), os.stat
    errors = 0
    for moment in (int(1.5**power) for power in itertools.count(1)):
        first.save(tmp_path, shard_bytes=shard_bytes)
        looks = itertools.count()

        def saving_stat(path, looks=looks, moment=moment, **options):
            if str(path).startswith(str(tmp_path)) and next(looks) == moment:
                second.save(tmp_path, shard_bytes=shard_bytes)
            return stat(path, **options)

        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", saving_stat)
            try:
                assert_is_one_of(load(tmp_path), tiny("llama"), other)
            except CheckpointError:
                errors += 1
        if next(looks) <= moment:
            break
    assert errors > 3


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "chat_template.jinja"])
def test_a_file_that_changes_before_the_workers_read_is_named(
    load, workers, tmp_path, monkeypatch, other, name
):
    shutil.copytree(tiny("llama").folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("a")
    pool = workers(2)
    call = pool.call

    def change_and_call(function, *args, **options):
        if function.__name__ == "start":
            os.replace(shutil.copy(tmp_path / name, tmp_path / "new"), tmp_path / name)
        return call(function, *args, **options)

    monkeypatch.setattr(pool, "call", change_and_call)
    with pytest.raises(OSError, match=f"{name} has changed"):
        load(tmp_path, pp=2)


def test_a_save_of_another_model_that_is_killed_leaves_one_of_the_two(load, tmp_path, monkeypatch, other):
    first, second = load(with_tokenizer(tiny("llama").model)), load(other.folder, trainable=True)
    optimizer, outcomes = second.optimizer(lr=0.1), []
    for allowed in itertools.count():
        first.save(tmp_path, overwrite=True)
        assert not list(tmp_path.glob("[.o]*"))
        steps = itertools.count()

        def until_killed(change, steps=steps, allowed=allowed):
            def guarded(*args, **options):
                if next(steps) >= allowed:
                    raise SystemExit
                change(*args, **options)

            return guarded

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(os, name, until_killed(getattr(os, name)))
            try:
                second.save(tmp_path, optimizer=optimizer)
                break
            except SystemExit:
                pass
        model, state = load(tmp_path), optimizer_folder(tmp_path)
        assert_is_one_of(model, other if state else tiny("llama"))
        assert model.prompt_reader.has_tokenizer == (state is None)
        outcomes.append(state and (state / "optimizer.json").is_file())
    assert set(outcomes) == {None, True}


def test_ctrl_c_does_not_leave_a_folder_between_two_models(load, tmp_path, monkeypatch, other):
    load(tiny("llama").folder).save(tmp_path)
    model, steps = load(other.folder), itertools.count()

    def replace(*args, replace=os.replace):
        if next(steps) == 2:
            raise KeyboardInterrupt
        replace(*args)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        model.save(tmp_path)
    assert names(tmp_path) == names(other.folder)
    assert_is_one_of(load(tmp_path), other)


@pytest.mark.parametrize("fate", ["deleted", "overwritten"])
def test_text_modules_and_saving_outlive_the_folder(load, tmp_path, other, fate):
    root = old_folder(mean_pooling(), DENSE, model=tiny("llama").model)
    (root / "chat_template.jinja").write_text("{{ messages[0].content }} b")
    kept, chat = shutil.copytree(root, tmp_path / "kept"), [{"role": "user", "content": "a"}]
    model, embedder, expected = load(root, task="generate"), load(root, 2), load(kept, task="generate")
    if fate == "deleted":
        shutil.rmtree(root)
    else:
        shutil.copytree(other.folder, root, dirs_exist_ok=True)
        for name in ("tokenizer.json", "chat_template.jinja", "2_Dense/pytorch_model.bin"):
            (root / name).write_text("{}")
    options = {"max_tokens": 5, "temperature": 0}
    assert model.chat(chat, **options)[0].text == expected.chat(chat, **options)[0].text != ""
    assert_close(model.embed(TEXTS), expected.embed(TEXTS))
    embedder.save(tmp_path / "saved")
    assert names(tmp_path / "saved") == names(kept)
    assert_close(tensors(tmp_path / "saved"), tensors(kept))
    assert_close(load(tmp_path / "saved").embed(TEXTS), expected.embed(TEXTS))


def test_a_bare_vocabulary_outlives_the_folder(load, tmp_path):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    library, model = write_sentencepiece(folder / "tokenizer.model"), load(folder)
    shutil.rmtree(folder)
    assert model.tokenize("the tide") == library.encode(["the tide"], add_bos=True)


@pytest.mark.parametrize("kind", ["safetensors", "pickle", "quantised"])
def test_large_carried_tensors_are_read_from_files_that_stay_open(load, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("zoo.checkpoint.tensors._COPIED_BYTES", 0)
    source = tiny("llama")
    if kind == "quantised":
        source = quantized(saved(random_model("llama", intermediate_size=56)), RECIPES["gptq/act-order"])
    folder = shutil.copytree(source.folder, tmp_path / "model")
    if kind == "pickle":
        torch.save(tensors(folder), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    model = load(folder, task="embed")
    model.save(folder)
    shutil.rmtree(folder)
    model.save(tmp_path / "saved")
    torch.testing.assert_close(tensors(tmp_path / "saved"), tensors(source.folder), atol=0, rtol=0)


@pytest.fixture
def base(tmp_path, monkeypatch):
    """A folder for a checkpoint whose carried tensors count as large."""
    monkeypatch.setattr("zoo.checkpoint.tensors._COPIED_BYTES", 0)
    monkeypatch.setattr("zoo.checkpoint.tensors._ROUNDED_BYTES", 0)
    return shutil.copytree(tiny("llama").folder, tmp_path / "base")


def test_a_trainable_model_is_saved_whole_after_its_files_were_written_over(load, tmp_path, base, other):
    model, change = load(base, task="embed", trainable=True), {"model.norm.weight": torch.ones(48)}
    model.update_weights(change)
    shutil.copyfile(other.folder / "model.safetensors", base / "model.safetensors")
    model.save(tmp_path / "saved")
    expected = tensors(tiny("llama").folder) | change
    torch.testing.assert_close(tensors(tmp_path / "saved"), expected, atol=0, rtol=0)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_what_the_ranks_hold_is_written_and_a_lost_tensor_is_named(load, tmp_path, base, other, file):
    write = save_file if file == "model.safetensors" else torch.save
    (base / "model.safetensors").unlink()
    write(tensors(tiny("llama").folder), base / file)
    write(tensors(other.folder), tmp_path / file)
    model = load(base, task="embed")
    model.save(tmp_path / "whole")
    shutil.copyfile(tmp_path / file, base / file)
    with pytest.raises(OSError, match=f"{file} has changed.* lacks lm_head.weight.*All else is saved"):
        model.save(tmp_path / "saved")
    assert_close(load(tmp_path / "saved", task="embed").embed([IDS]), model.embed([IDS]))
    assert "lm_head.weight" not in tensors(tmp_path / "saved")
    with pytest.raises(ValueError, match="lm_head.weight, which this one lacks"):
        model.save(tmp_path / "whole")


def test_quantised_weights_whose_files_were_written_over_are_saved_widened(load, tmp_path, base, other):
    model = load(base, quantize="int4", activations="float")
    shutil.copyfile(other.folder / "model.safetensors", base / "model.safetensors")
    with pytest.warns(UserWarning, match="has changed.*saved in float32"):
        model.save(tmp_path / "saved")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_close(opened(torch.tensor([IDS])).logits[0], model.logits([IDS])[0])


USERS_FILES = [
    *("notes.txt", "tokenizer_notes.md", "vocab.csv", "ranker.model", "train.py", "params.json"),
    *("vectors.safetensors", "2024_run/config.json", "optimizer-20240101/log.txt", "1_Pooling/plot.png"),
]


def write_users_files(folder):
    for name in USERS_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")


def sharded_pickles():
    folder = with_tokenizer(tiny("llama").model, chat_template="a")
    (folder / "parts").mkdir()
    torch.save(tensors(folder), folder / "parts/all.bin")
    index = {"weight_map": dict.fromkeys(tensors(folder), "parts/all.bin") | {"stray": "notes.txt"}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize(
    "earlier",
    [
        sharded_pickles,
        lambda: old_folder(mean_pooling(), DENSE),
        lambda: old_folder(mean_pooling(), DENSE, nested=True),
        lambda: adapted(tiny("llama"), target_modules=["q_proj"]).folder,
    ],
)
def test_a_save_removes_the_earlier_model_and_nothing_else(load, other, earlier):
    folder = earlier()
    write_users_files(folder)
    load(other.folder).save(folder, overwrite=True)
    assert names(folder) - {"README.md"} == {*names(other.folder), *USERS_FILES}
    assert_is_one_of(load(folder), other)


def test_a_save_deletes_nothing_behind_a_link(load, tmp_path, other):
    folder = old_folder(mean_pooling())
    (folder / "1_Pooling").symlink_to(shutil.move(folder / "1_Pooling", tmp_path))
    load(other.folder).save(folder, overwrite=True)
    assert names(tmp_path) == {"1_Pooling/config.json"}


def test_a_folder_without_a_model_keeps_all_that_it_has(load, tmp_path, other):
    for name in ("vocab.txt", "chat_template.jinja", "pytorch_model.bin"):
        (tmp_path / name).write_text("a")
    load(other.folder).save(tmp_path)
    assert names(tmp_path) == {*names(other.folder), "vocab.txt", "chat_template.jinja", "pytorch_model.bin"}


def test_a_save_copies_only_the_models_own_files(load, tmp_path):
    folder = old_folder(mean_pooling(), model=tiny("llama").model)
    for name, text in {"modeling_own.py": "from .helper_own import x", "helper_own.py": ""}.items():
        (folder / name).write_text(text)
    expected = names(folder)
    write_users_files(folder)
    load(folder, config={"auto_map": {"AutoModel": "modeling_own.Own"}}).save(tmp_path)
    assert names(tmp_path) == expected


def test_a_template_with_a_byte_order_mark_gives_the_same_prompt(load):
    folder = with_tokenizer(tiny("llama").model)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}", "utf-8-sig")
    load(folder).save(folder)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == "{{ messages[0].content }}"


@pytest.mark.parametrize("trainable", [False, True])
def test_a_weight_too_large_for_float16_is_named(load, tmp_path, trainable):
    shutil.copy(tiny("llama").folder / "config.json", tmp_path)
    stored = tensors(tiny("llama").folder)
    stored["model.layers.2.mlp.up_proj.weight"][-1, 0] = -1e5
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"layers.2.mlp.up_proj.weight has a value of 1e\+05.*float16"):
        load(tmp_path, 2, dtype="float16", trainable=trainable)
    assert load(tmp_path, dtype="bfloat16").logits([IDS])[0].isfinite().all()


def test_a_save_takes_only_its_own_models_optimizer(load, tmp_path):
    model, another = (load(tiny("llama").folder, trainable=True) for _ in range(2))
    model.optimizer(lr=0.1)
    with pytest.raises(ValueError, match="another model's"):
        model.save(tmp_path, optimizer=another.optimizer(lr=0.1))
    with pytest.raises(ValueError, match="it is a SGD"):
        model.save(tmp_path, optimizer=torch.optim.SGD(tiny("llama").model.parameters()))
    assert not names(tmp_path)
