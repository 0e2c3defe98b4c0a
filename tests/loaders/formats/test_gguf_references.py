"""GGUF's tokenizers and metadata against llama.cpp's test vocabularies and tables. Nothing is built."""

import json
import random
from dataclasses import replace
from functools import cache

import pytest
import tokenizers
from gguf import TokenType

from benchmarks.peers import llama_cpp_source
from loaders.files.fields import Fields
from loaders.files.folder import Folder
from loaders.formats.gguf import tokenizer as gguf_tokenizer
from loaders.formats.gguf.config import model_config
from loaders.formats.gguf.container import read_container
from loaders.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from loaders.formats.gguf.vocabulary import ROLE_SPELLINGS, STOP_SPELLINGS, Vocabulary
from loaders.formats.vocabularies import REFUSAL_FIELD
from tests.support import llama_cpp_tables as tables
from tests.support.gguf_files import FAMILIES, family_model, text_metadata, tokenizer_of, write_gguf

pytestmark = pytest.mark.slow

VOCABULARIES = (
    *("bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
    *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
)
SEPARATOR = "\n__ggml_vocab_test__\n"
TOKENS = dict.fromkeys(("<unk>", "<bos>", "<end>"), TokenType.CONTROL) | dict.fromkeys("ab", TokenType.NORMAL)
FRAGMENTS = (
    *("the", " the", " Hello", "WORLD", "camelCase", "ÉCOLEs", "e\u0301", "Привет", " мир", "नमस्ते", "ไทย"),
    *("世界", "こんにちは", "한국어", "ㄅ", "'s", "'LL", "'t"),
    *("1", "23", "4567", "1234567", "٣٤٥٦", "½"),
    *(" ", "  ", "     ", " " * 19, " " * 600, "\xa0", "\u3000", "\t", "\n", "\n\n", "\r\n", " \n "),
    *(".", ", ", "!?", "$", "`", "~", "/", "_", "(", "|", "…", "。", "🌊", "IMGIMGABZ", "<sentinel:12>"),
)


def container(path):
    return read_container(Folder(path.parent).weight_file(path.name))


def vocabulary_file(name):
    return llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"


def cases(name):
    """Each text of a test vocabulary, with its ids."""
    file = vocabulary_file(name)
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    return [(text, [int(token) for token in line.split()]) for text, line in zip(texts, lines, strict=True)]


def test_no_vocabulary_with_expected_ids_is_left_out():
    listed = {f"{vocabulary_file(name).name}.out" for name in VOCABULARIES}
    assert {path.name for path in (llama_cpp_source() / "models").glob("*.out")} == listed


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_vocabulary_gives_the_expected_ids_and_its_text_back(name):
    tokenizer = tokenizer_of(container(vocabulary_file(name)).metadata)
    assert len(cases(name)) >= 46
    for text, ids in cases(name):
        assert tokenizer.backend(text, add_special_tokens=False)["input_ids"] == ids, text
        if name != "bert-bge":  # it drops case, accents and spaces
            assert tokenizer.decode(ids) == text


def test_gemma4_takes_each_run_of_line_breaks_that_is_a_token_whole():
    """llama.cpp has a rule for that, and zoo relies on the merges."""
    values = container(vocabulary_file("gemma-4")).metadata
    runs = {text: token for token, text in enumerate(values["tokenizer.ggml.tokens"]) if set(text) == {"\n"}}
    assert len(runs) > 30
    assert tokenizer_of(values).encode(list(runs)) == [[2, token] for token in runs.values()]


def test_command_r_keeps_its_three_templates():
    values = container(vocabulary_file("command-r")).metadata
    expected = {name: values[f"tokenizer.chat_template.{name}"] for name in ("tool_use", "rag")}
    expected["default"] = values["tokenizer.chat_template"]
    assert tokenizer_of(values).backend.chat_template == expected


def small_tokenizer(model="gpt2", pre="gpt-2"):
    return tokenizer_of(text_metadata(model, TOKENS, pre=pre, merges=[], bos_token_id=1))


def test_each_kind_of_tokenizer_is_followed_or_refused_by_name():
    refused = {"t5", "rwkv", "plamo2", "hybriddna", "whitespace", "test"}
    assert tables.tokenizer_models() == {"llama", "gpt2", "gemma4", "bert", "none", "no_vocab"} | refused
    for model in refused:
        assert repr(model) in small_tokenizer(model).settings()[REFUSAL_FIELD]


def test_each_pre_tokenizer_is_followed_or_refused_by_name():
    assert tables.pre_tokenizers().keys() == PRE_TOKENIZERS.keys() | {"whitespace"}
    assert "'whitespace'" in small_tokenizer(pre="whitespace").settings()[REFUSAL_FIELD]


def words(patterns, texts):
    splits = [tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    splitter = tokenizers.pre_tokenizers.Sequence(splits)
    words_of_texts = []
    for text in texts:
        words_of_texts.append([word for word, _ in splitter.pre_tokenize_str(text)])
    return words_of_texts


@cache
def common_texts():
    rng = random.Random(0)
    mixed = ["".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 9))) for _ in range(1500)]
    return [text for text, _ in cases("qwen35")] + mixed


def edges_of_ranges(patterns):
    """Each character that the patterns name, and its neighbours, between letters of several scripts."""
    codes = {ord(character) + step for character in "".join(patterns) for step in (-1, 0, 1)}
    characters = [chr(code) for code in sorted(codes) if not 0xD800 <= code < 0xE000]
    return [f"{side}{character}{side}" for character in characters for side in "a1.世한"]


def reference_patterns(name):
    patterns = tables.patterns(name)
    if name == "kimi-k2" or ("[^a-z]" in patterns[0] and tables.original_patterns(name)):
        return tables.original_patterns(name)  # llama.cpp's own know upper from lower case only in ASCII
    if name == "afmoe":  # its first pattern stands for code, which ends a word after each group of three
        assert patterns[0] == r"\p{AFMoE_digits}"
        return [r"\P{N}*\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))", *patterns[1:]]
    return patterns


@cache
def assert_same_words(ours, theirs):
    texts = common_texts() + edges_of_ranges(ours + theirs)
    for text, actual, expected in zip(texts, words(ours, texts), words(theirs, texts), strict=True):
        assert actual == expected, text


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_a_pre_tokenizer_has_the_words_and_switches_of_the_table(name):
    files = small_tokenizer(pre=name).files
    pipeline = tokenizers.Tokenizer.from_str(files.read("tokenizer.json").decode())
    steps = json.loads(pipeline.to_str())["pre_tokenizer"]["pretokenizers"]
    ours = [step["pattern"]["Regex"] for step in steps if step["type"] == "Split"]
    assert_same_words(tuple(ours), tuple(reference_patterns(name)))
    switches = tables.pre_tokenizers()[name]
    adds_bos = "add_bos" in switches or switches["pre_type"].endswith("GEMMA4")
    assert pipeline.encode("").ids == ([1] if adds_bos else [])
    assert pipeline.model.ignore_merges == ("ignore_merges" in switches)
    assert (steps[-1]["type"] == "ByteLevel") == tables.is_byte_level(name)
    escapes_spaces = pipeline.normalizer is not None and pipeline.normalizer.normalize_str(" ") == "▁"
    assert escapes_spaces == ("escape_whitespaces" in switches)


def with_normal_token(text):
    return Vocabulary(Fields(text_metadata("gpt2", TOKENS | {text: TokenType.NORMAL})))


def test_each_spelling_stops_and_is_retyped_as_in_the_table():
    token = len(TOKENS)
    roles = tables.role_spellings()
    stopping = tables.stop_spellings().union(*(roles.get(role, ()) for role in tables.stopping_roles()))
    controls = tables.stop_spellings().union(*roles.values())
    assert controls == set(STOP_SPELLINGS).union(*ROLE_SPELLINGS.values())
    assert with_normal_token("</s>").stops == []  # as in the model's own tokenizer, where it is then text
    for text in controls - {"</s>"}:
        vocabulary = with_normal_token(text)
        assert vocabulary.types[token] == TokenType.CONTROL, text
        assert vocabulary.stops == ([token] if text in stopping else []), text
    assert len(tables.shown_spellings()) == 4
    for text in tables.shown_spellings():
        assert with_normal_token(text).types[token] == TokenType.USER_DEFINED


def test_each_key_of_the_tokenizer_and_the_sampler_is_read(monkeypatch):
    asked = set()

    class Watched(Fields):
        def get(self, name, default=None):
            asked.add(name)
            return super().get(name, default)

    monkeypatch.setattr(gguf_tokenizer, "Fields", Watched)
    for name in ("bert-bge", "llama-spm", "gpt-2"):
        assert tokenizer_of(container(vocabulary_file(name)).metadata).present
    samplers = {key for key in tables.keys().values() if key.startswith("general.sampling.")}
    unread = {key for key in (tables.keys_read_in(tables.source()) | samplers) - asked if "%s" not in key}
    assert {key.rpartition(".")[2] for key in unread} == {
        *("precompiled_charsmap", "remove_extra_whitespaces"),  # for T5's kind, which is refused
        *("mirostat_tau", "mirostat_eta", "xtc_threshold"),  # for samplers that are refused
        *("mask_token_id", "token_type_count"),  # which no text's ids depend on
    }


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_key_of_a_model_changes_its_config_or_is_refused_by_name(model_type):
    """Every key that llama.cpp has for any architecture, set to a value that no default has."""
    architecture = FAMILIES[model_type][0]
    stored = container(write_gguf(family_model(model_type), ("F32",)).folder)
    yarn = {"type": "yarn", "factor": 4.0}
    values = stored.metadata | {f"{architecture}.rope.scaling.{key}": value for key, value in yarn.items()}
    usual = model_config(replace(stored, metadata=values))
    ignored = set()
    for key in (key.removeprefix("%s.") for key in tables.keys().values() if key.startswith("%s.")):
        try:
            if model_config(replace(stored, metadata=values | {f"{architecture}.{key}": 7})) == usual:
                ignored.add(key)
        except ValueError as error:
            # Llama's count of experts is followed, and then the other count is missed.
            assert key in str(error) or (key == "expert_count" and "expert_used_count" in str(error))
    harmless = {
        *("vocab_size", "expert_feed_forward_length", "expert_shared_feed_forward_length"),  # as the tensors
        *("rope.scaling.finetuned", "attention.layer_norm_epsilon"),  # in no computation of these models
        "rope.scale_linear",  # an older spelling, which gives way
    }
    if model_type in ("mixtral", "gpt_oss"):
        harmless.add("feed_forward_length")
    if model_type == "gemma3_text":
        harmless.add("attn_logit_softcapping")
    assert ignored <= harmless
