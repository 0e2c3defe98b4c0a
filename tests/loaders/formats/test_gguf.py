"""GGUF files against transformers with the values that the gguf package reads from them."""

import json
import random
import struct
from functools import cache

import pytest
import torch
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import zoo
from tests.support.checks import PROMPTS, check
from tests.support.gguf_files import FAMILIES, family_model, write_gguf
from tests.support.matrix import run
from tests.support.mock_hub import mock_hub
from tests.support.tiny import new_folder
from tests.support.vocabularies import write_sentencepiece

PACKED = ("Q4_0", "Q8_0", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "MXFP4")
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
WIDE |= {"head_dim": 32, "num_hidden_layers": 2}
FLOATS = {"dtype": "float32", "activations": "float"}
TEXTS = ["the tide  comes in", " héllo 12345 🌊\n\nthere's", ""]


@cache
def llama():
    return write_gguf(family_model("llama"))


@cache
def of_every_type():
    return write_gguf(family_model("llama", **WIDE), PACKED)


@pytest.mark.parametrize(
    "model_type", [run(name, quick=name in ("mixtral", "gemma3_text", "gpt_oss")) for name in FAMILIES]
)
def test_a_family_at_an_uneven_layout(load, model_type):
    kinds = ("MXFP4",) if model_type == "gpt_oss" else ("Q4_0", "Q8_0", "Q5_0", "F16", "BF16")
    reference = write_gguf(family_model(model_type), kinds)
    check(load(reference.folder, 2, 2, **FLOATS), reference)


@pytest.mark.parametrize("tp", [1, 3])
def test_every_packed_type_keeps_its_values_through_a_save(load, tp, tmp_path):
    reference = of_every_type()
    model = load(reference.folder, tp, **FLOATS)
    check(model, reference)
    model.save(tmp_path)
    weights = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(weights[key], own) for key, own in reference.model.state_dict().items())


@pytest.mark.parametrize("tp", [1, 3])
def test_integer_products_stay_near_the_float_ones(load, tp):
    reference = of_every_type()
    (logits,) = load(reference.folder, tp, dtype="float32").logits(PROMPTS[2:])
    expected = reference.logits(PROMPTS[2])
    assert 1e-4 < (logits - expected).norm() / expected.norm() < 0.03


def test_packed_weights_take_about_the_bytes_of_the_file():
    file = of_every_type().folder
    planned = zoo.plan(file, device="cpu", activations="int8").ranks[0].weight_bytes
    assert 0.95 < planned / file.stat().st_size < 1.1  # 101 rows leave most of a last panel empty


def test_other_types_are_widened_with_a_warning(load):
    reference = write_gguf(family_model("llama", **WIDE), ("Q4_1", "Q3_K", "Q8_0"))
    with pytest.warns(UserWarning, match=r"\d+ of Q3_K, \d+ of Q4_1.*widened"):
        check(load(reference.folder, **FLOATS), reference)


def test_a_split_file_of_a_repository_is_fetched_alone(load, monkeypatch):
    reference = write_gguf(family_model("llama"), split_max_tensors=12)
    folder, first = reference.folder.parent, reference.folder.name
    parts = {path.name for path in folder.iterdir()}
    (folder / "other.gguf").write_bytes(llama().folder.read_bytes())
    with mock_hub(monkeypatch, new_folder()) as hub:
        hub.add("someone/model", folder)
        check(load("someone/model", gguf_file=first, **FLOATS), reference)
        assert hub.fetched == parts and len(parts) == 3
        with pytest.raises(ValueError, match=r"has no absent\.gguf; it has .*other\.gguf"):
            load("someone/model", gguf_file="absent.gguf")
        with pytest.raises(ValueError, match="gguf_file"):
            load("someone/model")
    (folder / max(parts)).unlink()
    with pytest.raises(ValueError, match=f"has no {max(parts)}"):
        load(reference.folder)


def test_a_sentencepiece_vocabulary_and_a_template(load, tmp_path):
    peer = write_sentencepiece(tmp_path / "tokenizer.model")
    pieces = ModelProto.FromString(peer.serialized_model_proto()).pieces

    def vocabulary(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([piece.piece for piece in pieces])
        writer.add_token_scores([piece.score for piece in pieces])
        writer.add_token_types([piece.type for piece in pieces])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
        writer.add_chat_template("{{ bos_token }}{{ messages[0].content }} then")

    model = load(write_gguf(family_model("llama", vocab_size=len(pieces)), more=vocabulary).folder)
    assert model.tokenize(TEXTS) == [[1, *peer.encode(text)] for text in TEXTS]
    (reply,) = model.chat([{"role": "user", "content": "the moon"}], max_tokens=1)
    assert model.tokenizer.decode(reply.prompt_token_ids[1:]).strip() == "the moon then"


def test_a_byte_pair_vocabulary(load):
    peer = transformers.Qwen2Tokenizer().train_new_from_iterator([TEXTS * 3], 290)
    peer.save_pretrained(folder := new_folder())
    merges = json.loads((folder / "tokenizer.json").read_text())["model"]["merges"]

    def vocabulary(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(peer.convert_ids_to_tokens(range(len(peer))))
        writer.add_token_types([3 if token in peer.all_special_ids else 1 for token in range(len(peer))])
        writer.add_token_merges([" ".join(pair) for pair in merges])

    model = load(write_gguf(family_model("qwen2", vocab_size=len(peer)), more=vocabulary).folder)
    texts = [*TEXTS[:2], "the<|endoftext|> tide"]
    assert model.tokenize(texts) == peer(texts)["input_ids"]


def test_metadata_that_changes_the_maths_is_refused_by_name(load):
    reference = write_gguf(family_model("llama"), more=lambda writer: writer.add_max_alibi_bias(8.0))
    with pytest.raises(ValueError, match="max_alibi_bias"):
        load(reference.folder)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:200],
        lambda data: data[:-100],
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: data[:4] + struct.pack("<I", 9) + data[8:],
        lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:],
        lambda data: data[:24] + struct.pack("<Q", 2**40) + data[32:],
    ],
)
def test_a_damaged_file_is_named(load, tmp_path, damage):
    (file := tmp_path / "hurt.gguf").write_bytes(damage(llama().folder.read_bytes()))
    with pytest.raises(ValueError, match=r"hurt\.gguf"):
        load(file)


def test_any_changed_byte_of_the_header_loads_or_is_refused(tmp_path):
    data, rng, refused = llama().folder.read_bytes(), random.Random(0), 0
    for number in range(60):
        hurt = bytearray(data)
        hurt[rng.randrange(1500)] = rng.randrange(256)
        (file := tmp_path / f"{number}.gguf").write_bytes(hurt)
        try:
            zoo.load(file, device="cpu").close()
        except ValueError:
            refused += 1
    assert refused > 30
