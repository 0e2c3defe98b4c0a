"""A save replaces only its like, one at a time, and no other output takes the place of a model's file."""

import json
import os
import shutil
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file

from loaders.files.atomic_write import whole_file, write_whole
from loaders.saving import export
from loaders.saving.output_checks import check_output
from tests.support.adapters import adapted
from tests.support.command import run_zoo
from tests.support.encoders import mean_pooling, old_folder
from tests.support.families import LLAMA, tiny
from tests.support.quantized import RECIPES, quantized
from tests.support.tiny import assert_close, new_folder, random_model, random_prompts, saved

IDS = random_prompts(11)[0]
LORA = {"r": 3, "target_modules": ["q_proj"]}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def copy(*folders):
    target = new_folder()
    for folder in folders:
        shutil.copytree(folder, target, dirs_exist_ok=True)
    return target


def llama(**changes):
    return saved(random_model("llama", seed=1, **LLAMA | changes))


def adapter(**changes):
    return adapted(tiny("llama"), **{"target_modules": ["q_proj"]} | changes).folder


def with_pickle(folder, model):
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder


def with_file(name, text, *folders):
    folder = copy(*folders)
    (folder / name).write_text(text)
    return folder


def classifier():
    return saved(random_model("llama", transformers.AutoModelForSequenceClassification, **LLAMA)).folder


# What a folder holds, and what the refusal says of it.
UNLIKE_A_MODEL = {
    "another family": (lambda: copy(tiny("gpt2").folder), "architectures .*GPT2"),
    "another head": (classifier, "architectures .*ForSequenceClassification"),
    "deeper": (lambda: llama(num_hidden_layers=4).folder, "another size.*layers.3"),
    "wider MLP": (lambda: llama(intermediate_size=56).folder, "another size.*mlp"),
    "quantised": (
        lambda: copy(quantized(llama(intermediate_size=56), RECIPES["gptq/act-order"]).folder),
        "quantised in another way",
    ),
    "another in a second format": (lambda: with_pickle(llama().folder, tiny("gpt2").model), "another size"),
    "modules": (lambda: old_folder(mean_pooling(), model=tiny("llama").model), "sentence-transformers"),
    "adapter": (adapter, "an adapter"),
    "adapter beside a model": (lambda: copy(llama().folder, adapter()), "an adapter"),
    "damaged": (lambda: with_file("model.safetensors", "cut", llama().folder), "cannot be read"),
    "loose shard": (lambda: with_file("model-00001-of-00002.safetensors", ""), "no index lists"),
    "another program's config": (lambda: with_file("config.json", '{"port": 80}'), "no model's"),
}
UNLIKE_AN_ADAPTER = {
    "model": (lambda: llama().folder, "a whole model"),
    "adapter beside a model": (lambda: copy(llama().folder, adapter()), "a whole model"),
    "other layers": (lambda: adapter(target_modules=["v_proj"]), "an adapter of another size"),
}


@pytest.mark.parametrize(("lora", "cases"), [(None, UNLIKE_A_MODEL), (LORA, UNLIKE_AN_ADAPTER)])
def test_only_overwrite_deletes_what_is_not_the_like(load, tmp_path, lora, cases):
    model = load(tiny("llama").folder, lora=lora)
    model.save(tmp_path)
    for name, (earlier, cause) in cases.items():
        folder = earlier()
        before = contents(folder)
        with pytest.raises(ValueError, match=f"{cause}.*overwrite=True"):
            model.save(folder)
        assert contents(folder) == before, name
        model.save(folder, overwrite=True)
        assert contents(folder).keys() - {"README.md"} == contents(tmp_path).keys(), name


def test_a_model_replaces_its_like_in_every_format_and_dtype(load):
    like = llama(rms_norm_eps=0.1)
    folder = with_pickle(saved(like.model, max_shard_size="30KB").folder, like.model)
    model = load(tiny("llama").folder, 2)
    model.save(folder, dtype="bfloat16")
    model.save(folder)
    assert contents(folder).keys() == contents(tiny("llama").folder).keys()
    assert_close(load(folder).logits([IDS])[0], tiny("llama").logits(IDS))


def test_a_quantised_model_replaces_its_like_but_not_its_source(load, tmp_path):
    source = llama().folder
    model = load(source, quantize="int8")
    model.save(tmp_path)
    model.save(tmp_path)
    with pytest.raises(ValueError, match="an unquantised model"):
        model.save(source)
    with pytest.raises(ValueError, match="quantised in another way"):
        load(source, quantize="int4").save(tmp_path)


def test_an_adapter_replaces_its_like_but_never_its_base(load):
    base, folder = llama().folder, adapter()
    model = load(base, lora=LORA)
    model.save(folder)
    assert_close(load(folder).logits([IDS])[0], model.logits([IDS])[0])
    with pytest.raises(ValueError, match="the base that this adapter needs"):
        model.save(base, overwrite=True)


@pytest.mark.parametrize("lora", [None, LORA])
def test_an_optimizers_state_is_replaced_only_by_another(load, tmp_path, lora):
    model = load(tiny("llama").folder, trainable=True, lora=lora)
    optimizer = model.optimizer()
    model.save(tmp_path, optimizer=optimizer)
    model.save(tmp_path, optimizer=optimizer)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="an optimizer's state.*optimizer=.*overwrite=True"):
        model.save(tmp_path)
    assert contents(tmp_path) == before and len(list(tmp_path.glob("optimizer-*"))) == 1
    model.save(tmp_path, overwrite=True)
    assert not list(tmp_path.glob("optimizer-*"))


def test_a_second_save_waits_for_the_first(load, tmp_path, monkeypatch):
    second = llama()
    first_model, second_model = load(tiny("llama").folder), load(second.folder)
    thread = threading.Thread(target=second_model.save, args=[tmp_path])
    commit, locked, asked = export.Export.commit, export.locked, threading.Event()

    def noting_lock(path):
        if thread.is_alive():
            asked.set()
        return locked(path)

    def commit_with_a_rival(self):
        if not asked.is_set():
            thread.start()
            asked.wait()
            thread.join(0.3)
            assert thread.is_alive()
        commit(self)

    monkeypatch.setattr(export, "locked", noting_lock)
    monkeypatch.setattr(export.Export, "commit", commit_with_a_rival)
    first_model.save(tmp_path, shard_bytes=30_000)
    thread.join()
    assert contents(tmp_path).keys() == contents(second.folder).keys()
    assert_close(load_file(tmp_path / "model.safetensors"), second.model.state_dict())


def test_an_export_deletes_a_model_only_if_told_to():
    folder = llama().folder
    status, _, err = run_zoo("export", tiny("llama").folder, folder)
    assert status == 1 and "--overwrite" in err
    assert run_zoo("export", tiny("gpt2").folder, folder, "--overwrite")[0] == 0
    assert json.loads((folder / "config.json").read_text())["model_type"] == "gpt2"


def test_calibration_writes_over_its_own_file_but_none_of_a_model(load):
    folder = with_file("chat_template.jinja", "a", tiny("llama").folder)
    (folder / "link.json").symlink_to("config.json")
    model, before = load(folder), contents(folder)
    for name in ("config.json", "model.safetensors", "chat_template.jinja", "link.json"):
        with pytest.raises(ValueError, match="is a file of a model"):
            model.calibrate([IDS], folder / name)
    assert contents(folder) == before
    for _ in range(2):
        model.calibrate([IDS], folder / "scales.json")
    assert contents(folder).keys() == {*before, "scales.json"}


def test_a_lone_gguf_file_is_a_model(tmp_path):
    (tmp_path / "small.gguf").touch()
    with pytest.raises(ValueError, match="is a file of a model"):
        check_output(tmp_path / "small.gguf")


def test_an_output_changes_at_once_and_keeps_its_links_and_its_mode(tmp_path):
    file, link = tmp_path / "results.json", tmp_path / "link"
    file.write_text("old")
    file.chmod(0o600)
    link.symlink_to(file)
    with pytest.raises(KeyboardInterrupt), whole_file(link) as output:
        output.write(b"half")
        output.flush()
        assert file.read_text() == "old"
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"results.json": b"old", "link": b"old"}
    write_whole(link, "new")
    assert (file.read_text(), file.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o600, True)


def test_an_output_may_be_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_whole(pipe, "results")
        assert reader.read() == "results"
