"""Meta's and Mistral's formats, written here from a transformers model."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from loaders.files.folder import Folder
from loaders.formats.meta import open_weights, read_config
from tests.support.checks import PROMPTS, check
from tests.support.families import tiny, to_stored
from tests.support.meta_files import META, SIZES, as_original, llama, write_meta, write_params
from tests.support.tiny import Tiny, assert_close
from tests.support.vocabularies import BYTE_PIECES, write_llama3, write_sentencepiece, write_tekken

MISTRAL = SIZES | {"head_dim": 8, "hidden_dim": 51, "vocab_size": 101, "norm_eps": 1e-6}


@pytest.mark.parametrize(("files", "table_axis", "tp", "pp"), [(1, 0, 1, 1), (3, 0, 2, 2), (3, 1, 4, 1)])
def test_metas_files_load_at_any_layout(load, tmp_path, files, table_axis, tp, pp):
    check(load(write_meta(tmp_path, files, table_axis), tp, pp), llama())


def test_any_slice_of_joined_files_can_be_read(tmp_path):
    source = open_weights(Folder(write_meta(tmp_path, 3, 1)), read_config(Folder(tmp_path)))
    for name, value in llama().model.state_dict().items():
        for index in [(), (slice(3, 21),), (5,), (slice(7, 9), slice(10, 40))[: value.dim()]]:
            assert torch.equal(source.read(name, index), value[index]), (name, index)


@pytest.mark.parametrize(
    ("case", "params"),
    [
        ("mistral", {"sliding_window": 4}),
        ("ministral", {"_sliding_window": [4, None]}),
        (
            "mixtral",
            {"moe": {"num_experts": 5, "num_experts_per_tok": 2}, "hidden_dim": 52, "norm_eps": 1e-5}
            | {"sliding_window": 20, "rope_theta": 1e6},
        ),
    ],
)
def test_mistrals_file_loads(load, tmp_path, case, params):
    tensors = as_original(to_stored(case, tiny(case).model.state_dict()))
    save_file(tensors, tmp_path / "consolidated.safetensors")
    check(load(write_params(tmp_path, MISTRAL | params), 2, 2), tiny(case))


def test_text_goes_through_a_bare_vocabulary_and_a_save_converts_the_folder(load, tmp_path):
    library = write_sentencepiece(write_meta(tmp_path, 3) / "tokenizer.model")
    load(tmp_path, 2).save(tmp_path / "saved")
    expected = llama().greedy(library.encode("the tide", add_bos=True), 4)
    for folder in (tmp_path, tmp_path / "saved"):
        assert load(folder).generate("the tide", max_tokens=4, ignore_eos=True)[0].token_ids == expected
    opened = Tiny(None, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))
    assert_close(opened.logits(PROMPTS[1]), llama().logits(PROMPTS[1]))


@pytest.mark.parametrize(
    ("params", "inner", "factor"),
    [
        ({"dim": 4096, "n_layers": 32}, 11008, None),
        ({"dim": 4096, "n_layers": 32, "ffn_dim_multiplier": 1.3, "multiple_of": 1024}, 14336, 8),
        ({"dim": 2048, "n_layers": 16, "ffn_dim_multiplier": 1.5}, 8192, 32),
        ({"dim": 3072, "n_layers": 28, "ffn_dim_multiplier": 1.0}, 8192, 32),
    ],
)
def test_the_sizes_of_metas_releases(tmp_path, params, inner, factor):
    params = params | {"n_heads": 32, "vocab_size": 9, "use_scaled_rope": bool(factor)}
    config = read_config(Folder(write_params(tmp_path, params)))
    assert (config["intermediate_size"], config.get("rope_scaling", {}).get("factor")) == (inner, factor)


def test_mistrals_theta_is_a_million_without_a_window(tmp_path):
    assert read_config(Folder(write_params(tmp_path, MISTRAL)))["rope_theta"] == 1e6


@pytest.mark.parametrize(
    ("write", "name", "bos", "eos", "size"),
    [
        (write_sentencepiece, "tokenizer.model", 1, 2, 300),
        (write_llama3, "tokenizer.model", 262, [263, 270, 271], len(BYTE_PIECES) + 256),
        (write_tekken, "tekken.json", 1, 2, 271),
    ],
)
def test_token_ids_come_from_the_vocabulary(tmp_path, write, name, bos, eos, size):
    write(tmp_path / name)
    config = read_config(Folder(write_params(tmp_path, META)), config_only=True)
    assert (config["bos_token_id"], config["eos_token_id"], config["vocab_size"]) == (bos, eos, size)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"dim": None}, "lacks dim"),
        ({"n_heads": "6"}, "n_heads='6'"),
        ({"head_dim": 7}, "7"),
        ({"vision_encoder": {"hidden_size": 8}}, "vision_encoder"),
        ({"lora": {"rank": 8}}, "lora"),
        ({"hidden_dim": 72, "sliding_window": [4, 8]}, "several sizes"),
        ({"hidden_dim": 72, "moe": {"num_experts": 2, "num_experts_per_tok": 1, "shared": 1}}, "shared"),
    ],
)
def test_params_that_are_not_understood_are_named(load, tmp_path, params, cause):
    with pytest.raises(ValueError, match=cause):
        load(write_params(write_meta(tmp_path), META | params))


@pytest.mark.parametrize(
    ("removed", "added", "cause"),
    [
        ("consolidated.01.pth", "notes.txt", "lacks consolidated.01.pth"),
        ("consolidated.02.pth", "notes.txt", "shape"),
        ("notes.txt", "consolidated.safetensors", "both"),
    ],
)
def test_a_wrong_set_of_files_is_refused(load, tmp_path, removed, added, cause):
    (write_meta(tmp_path, 3) / removed).unlink(missing_ok=True)
    (tmp_path / added).touch()
    with pytest.raises(OSError, match=cause):
        load(tmp_path)
