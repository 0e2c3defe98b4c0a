"""Tokenizers that come as a bare vocabulary, or with code that is never run."""

import json
import pickle

import pytest
import tokenizers

from tests.support.families import tiny
from tests.support.vocabularies import BYTE_PIECES, write_llama3, write_sentencepiece, write_tekken
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.text.tokenization.tokenizer import Tokenizer

TEXTS = ["the tide", "  two spaces,  and\nlines\n\n", "naïve 🌊 潮", " "]
CHAT = [
    {"role": "system", "content": "the moon"},
    {"role": "user", "content": "hello"},
    {"role": "assistant", "content": "there"},
    {"role": "user", "content": "the tide"},
]


def write_json(path, **fields):
    path.write_text(json.dumps(fields))


def custom_tokenizer(folder, case, **settings):
    """zoo's tokenizer for a folder whose configs name the checkpoint's own code, which must not run."""
    (folder / "own.py").write_text("raise SystemExit('the checkpoint ran its code')")
    config = json.loads((tiny(case).folder / "config.json").read_text())
    write_json(folder / "config.json", **config, auto_map={"AutoConfig": "own.Config"})
    named = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    write_json(folder / "tokenizer_config.json", **named | settings)
    return Checkpoint(folder).family.tokenizer(folder)


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.model.v3"])
def test_a_bare_sentencepiece_file_gives_the_librarys_ids(tmp_path, name):
    library = write_sentencepiece(tmp_path / name)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(TEXTS) == library.encode(TEXTS, add_bos=True)
    assert [tokenizer.decode([*ids, 2, 5000]) for ids in tokenizer.encode(TEXTS)] == TEXTS


def test_each_text_of_a_pair_has_its_own_ends_and_the_mask_shows_them(tmp_path):
    library = write_sentencepiece(tmp_path / "tokenizer.model")
    write_json(tmp_path / "tokenizer_config.json", add_eos_token=True)
    backend = Tokenizer(tmp_path).backend
    first, second = library.encode(TEXTS[:2], add_bos=True, add_eos=True)
    for texts, ids in [(TEXTS[:1], first), (TEXTS[:2], first + second)]:
        encoded = backend(*texts, return_special_tokens_mask=True)
        assert encoded["input_ids"] == ids
        assert encoded["special_tokens_mask"] == [library.is_control(token) for token in ids]


def test_llama_3s_file_is_split_by_its_pattern_and_has_its_special_tokens(tmp_path):
    write_llama3(tmp_path / "tokenizer.model")
    tokenizer = Tokenizer(tmp_path)
    bos = len(BYTE_PIECES)  # the first special token
    # Digits go in threes, so the piece "1234" is never reached.
    assert tokenizer.encode(["1234 the<|eot_id|>"]) == [[bos, 260, ord("4"), 258, bos + 9]]
    texts = [*TEXTS, "a" * 60_000]
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(texts)] == texts


def test_tekkens_ids_follow_its_special_tokens(tmp_path):
    write_tekken(tmp_path / "tekken.json")
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(["[INST]1234 the"]) == [[1, 3, 270, 10 + ord("4"), 268]]
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(TEXTS)] == TEXTS


def test_a_tekken_file_that_lists_no_special_tokens_has_mistrals_marks_for_tools(tmp_path):
    write_tekken(tmp_path / "tekken.json")
    assert Tokenizer(tmp_path).encode(["[AVAILABLE_TOOLS][/TOOL_RESULTS][TOOL_CALLS]"]) == [[1, 5, 8, 9]]


@pytest.mark.parametrize("name", ["tokenizer.model", "tekken.json"])
@pytest.mark.parametrize("content", [b"", b"{}", b"QQ== 0\nQg==\n", b"QQ== 0\n"])
def test_a_damaged_vocabulary_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OSError, match=name):
        Tokenizer(tmp_path).encode(["a"])


@pytest.mark.parametrize(
    ("case", "settings", "bos"),
    [
        ("internlm", {}, True),
        ("internlm", {"add_bos_token": False}, False),
        ("internlm2", {}, True),
        ("Yi", {}, False),
        ("baichuan", {}, False),
    ],
)
def test_a_checkpoints_own_class_is_read_as_plain_sentencepiece(tmp_path, case, settings, bos):
    library = write_sentencepiece(tmp_path / "tokenizer.model")
    assert custom_tokenizer(tmp_path, case, **settings).encode(TEXTS) == library.encode(TEXTS, add_bos=bos)


@pytest.mark.parametrize("settings", [{}, {"tokenizer_class": "PreTrainedTokenizerFast", "auto_map": {}}])
@pytest.mark.parametrize("case", ["xverse", "aquila"])
def test_a_tokenizer_json_is_read_as_it_is(tmp_path, case, settings):
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator(TEXTS * 2, vocab_size=270, show_progress=False)
    library.save(str(tmp_path / "tokenizer.json"))
    assert custom_tokenizer(tmp_path, case, **settings).encode(TEXTS) == [
        library.encode(text).ids for text in TEXTS
    ]


def test_internlm2s_turn_marks_replace_pieces_and_a_chat_has_one_bos(tmp_path):
    library = write_sentencepiece(tmp_path / "tokenizer.model")
    marks = {
        "41": {"content": "<|im_start|>", "special": True},
        "40": {"content": "<|im_end|>", "special": True},
    }
    template = "{{ bos_token }}<|im_start|>{{ messages[0].role }}\n{{ messages[0].content }}<|im_end|>"
    tokenizer = custom_tokenizer(tmp_path, "internlm2", added_tokens_decoder=marks, chat_template=template)
    ids = tokenizer.chat(CHAT[1:2])
    assert ids == [1, 41, *library.encode("user\nhello"), 40]
    assert tokenizer.decode(ids) == "user\nhello"
    assert tokenizer.stop_ids == [40]
    assert pickle.loads(pickle.dumps(tokenizer.backend)).decode(ids) == "<s><|im_start|>user\nhello<|im_end|>"


def test_internlm2_stops_at_its_usual_mark_where_no_file_names_it(tmp_path):
    assert custom_tokenizer(tmp_path, "internlm2").stop_ids == [92542]


@pytest.mark.parametrize(("case", "between"), [("baichuan/1-7b", [2]), ("baichuan", [])])
def test_baichuans_chat_is_built_from_its_token_ids(tmp_path, case, between):
    library = write_sentencepiece(tmp_path / "tokenizer.model")
    write_json(tmp_path / "generation_config.json", user_token_id=195, assistant_token_id=196)
    tokenizer = custom_tokenizer(tmp_path, case)
    system, first, answer, second = (library.encode(message["content"]) for message in CHAT)
    assert tokenizer.chat(CHAT) == [*system, 195, *first, 196, *answer, *between, 195, *second, 196]
    assert tokenizer.chat(CHAT[1:3], reply=False) == [195, *first, 196, *answer, 2]
    with pytest.raises(ValueError, match="tool"):
        tokenizer.chat([{"role": "tool", "content": "4"}])


def test_a_chat_has_one_bos_when_template_and_tokenizer_json_both_add_it(tmp_path):
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "hello": 1}, "hello"))
    library.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    library.save(str(tmp_path / "tokenizer.json"))
    settings = {"bos_token": "<s>", "chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    write_json(tmp_path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", **settings)
    tokenizer = Tokenizer(tmp_path)
    assert [tokenizer.chat(CHAT[1:2])] == tokenizer.encode(["hello"]) == [[0, 1]]
