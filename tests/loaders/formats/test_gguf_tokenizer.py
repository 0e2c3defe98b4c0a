"""The tokenizers, templates, stop tokens and sampling defaults of small GGUF files."""

import json
import warnings

import pytest
import transformers
from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.gguf_files import family_model, metadata, text_metadata, tokenizer_of, write_gguf

NORMAL = TokenType.NORMAL
CONTROL = TokenType.CONTROL
USER_DEFINED = TokenType.USER_DEFINED
BYTES = dict.fromkeys(sorted(ByteLevel.alphabet()), NORMAL)
MERGES = ["1 2", "12 3", "123 4", "a b"]
MERGED = dict.fromkeys(["12", "123", "1234", "ab"], NORMAL)
PIECES = {"<unk>": TokenType.UNKNOWN, "<s>": CONTROL, "</s>": CONTROL}
PIECES |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
PIECES |= dict.fromkeys(["▁", "a", "b", "▁a", "▁b", "\n", "\n\n"], NORMAL)
TEMPLATES = {
    "tokenizer.chat_template": "a{{ messages[0].content }}<|im_end|>",
    "tokenizer.chat_template.tool_use": "{{ tools[0].function.name }}{{ messages[0].content }}<|im_end|>",
}
MESSAGES = [{"role": "user", "content": "a"}]
TOOLS = [{"type": "function", "function": {"name": "b", "parameters": {"type": "object", "properties": {}}}}]


def byte_pairs(extra_tokens=None, pre="qwen2", merges=MERGES, **keys):
    """The metadata of a byte-level BPE vocabulary. `extra_tokens` have the ids from 260."""
    return text_metadata("gpt2", BYTES | MERGED | (extra_tokens or {}), pre=pre, merges=merges, **keys)


def sentencepiece(extra_tokens=None, **keys):
    return text_metadata("llama", PIECES | (extra_tokens or {}), **keys)


def spelt(values, text):
    """The tokens, by name, that a file with this metadata gives a text."""
    (ids,) = tokenizer_of(values).encode([text])
    return [values["tokenizer.ggml.tokens"][token] for token in ids]


def generation(values):
    return tokenizer_of(values).files.object("generation_config.json")


def stops(values):
    return {values["tokenizer.ggml.tokens"][token] for token in generation(values).get("eos_token_id", [])}


def model_file(values, model_type="llama"):
    sizes = {"vocab_size": len(values["tokenizer.ggml.tokens"]), "num_hidden_layers": 1}
    return write_gguf(family_model(model_type, **sizes), ("F32",), metadata(values)).folder


@pytest.mark.parametrize(
    ("pre", "expected"),
    [("smaug-bpe", ["123", "4"]), ("qwen35", list("1234")), ("gpt-2", ["1234"]), ("afmoe", list("1234"))],
)
def test_the_name_of_the_pre_tokenizer_decides_the_words(pre, expected):
    assert spelt(byte_pairs(pre=pre), "1234") == expected


def test_gemma4_merges_characters_and_always_begins_with_its_token():
    keys = {"merges": ["▁ a", "\n \n"], "bos_token_id": 1, "add_bos_token": False}
    values = text_metadata("gemma4", PIECES, **keys)
    assert spelt(values, "a a\n\né") == ["<s>", "a", "▁a", "\n\n", "<0xC3>", "<0xA9>"]
    tokenizer = tokenizer_of(values)
    assert tokenizer.decode(tokenizer.encode([" a b\né"])[0]) == " a b\né"


def test_word_pieces_follow_the_normalizer_of_the_file():
    tokens = dict.fromkeys(["[UNK]", "[CLS]", "[SEP]"], CONTROL) | dict.fromkeys(["▁a", "b", "▁!"], NORMAL)
    values = text_metadata("bert", tokens, unknown_token_id=0, bos_token_id=1, seperator_token_id=2)
    assert spelt(values, "Áb! b") == ["[CLS]", "▁a", "b", "▁!", "[UNK]", "[SEP]"]
    cased = values | {"tokenizer.ggml.normalizer.lowercase": False}
    assert spelt(cased, "Ab ab") == ["[CLS]", "[UNK]", "▁a", "b", "[SEP]"]


def test_sentencepiece_has_its_usual_ends_and_begins_a_word_after_an_added_token():
    values = sentencepiece({"<tool>": USER_DEFINED}, scores=[0] * (len(PIECES) + 1))
    assert spelt(values, "<tool>a") == ["<s>", "<tool>", "▁a"]
    assert spelt(values | {"tokenizer.ggml.add_space_prefix": False}, "<tool>a") == ["<s>", "<tool>", "a"]
    assert stops(values) == {"</s>"}


def test_a_file_named_phi3_strips_the_space_after_a_role():
    values = sentencepiece({"<|user|>": CONTROL})
    assert spelt(values, "<|user|>\na") == ["<s>", "<|user|>", "▁", "\n", "a"]
    assert spelt(values | {"general.name": "Phi-3 as Llama"}, "<|user|>\na") == ["<s>", "<|user|>", "▁a"]


@pytest.mark.parametrize("values", [byte_pairs(), sentencepiece()], ids=["byte pairs", "sentencepiece"])
def test_an_ordinary_token_that_serves_as_padding_stays_text(values):
    padding = values["tokenizer.ggml.tokens"].index("a")
    tokenizer = tokenizer_of(values | {"tokenizer.ggml.padding_token_id": padding})
    (ids,) = tokenizer.encode(["ba ab"])
    assert [ids] == tokenizer_of(values).encode(["ba ab"])
    assert tokenizer.decode(ids) == "ba ab"


def test_added_tokens_are_decoded_as_their_text_and_unused_ones_as_nothing():
    values = byte_pairs({"über": USER_DEFINED, "[PAD261]": TokenType.UNUSED})
    tokenizer = tokenizer_of(values)
    assert tokenizer.encode(["über"]) == [[260]]
    assert tokenizer.decode([260, 261]) == "über"


def test_a_merge_that_is_listed_twice_has_its_first_rank():
    values = byte_pairs({"bc": NORMAL}, merges=["a b", "b c", "a b"])
    assert spelt(values, "abc") == ["ab", "c"]


@pytest.mark.parametrize(
    ("tokens", "keys", "expected"),
    [
        (["<|im_end|>", "<|end|>", "<other>"], {}, {"<|im_end|>", "<|end|>"}),
        (
            ["<|im_end|>", "<a>", "<b>"],
            {"eot_token_id": 261, "eos_token_id": 2**31 - 1},
            {"<|im_end|>", "<a>"},
        ),
        (["<|fim_prefix|>", "<|fim_pad|>", "<|file_sep|>"], {}, {"<|fim_pad|>", "<|file_sep|>"}),
        (["<PAD>", "<a>"], {"fim_pad_token_id": 261}, {"<a>"}),
        (["<|return|>", "<|call|>", "<|end|>"], {}, {"<|return|>", "<|call|>"}),
        (["<|flush|>", "<|calls|>", "<|end|>"], {}, {"<|flush|>", "<|calls|>"}),
        (["<|return|>", "<|end|>"], {}, {"<|return|>", "<|end|>"}),
        (["</s>", "<|tool_response>"], {}, {"<|tool_response>"}),
        (["</s>", "<|im_end|>"], {}, {"<|im_end|>"}),
        (["</s>"], {"eos_token_id": 260}, {"</s>"}),
        ([], {}, set()),
    ],
)
def test_the_tokens_that_end_generation(tokens, keys, expected):
    assert stops(byte_pairs(dict.fromkeys(tokens, NORMAL), **keys)) == expected


def test_the_caller_can_replace_the_stop_tokens(load):
    model = load(model_file(byte_pairs({"<|im_end|>": NORMAL})), generation_config={"eos_token_id": [0]})
    assert model.generate([[1]], max_tokens=2, logit_bias={260: 100})[0].token_ids == [260, 260]


def test_the_channels_of_a_reply_stay_in_its_text():
    marks = ["<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
    tokenizer = tokenizer_of(byte_pairs(dict.fromkeys(marks, CONTROL)))
    (ids,) = tokenizer.encode(["<|channel|>a<|message|>b<|end|><|return|>"])
    assert tokenizer.decode(ids) == "<|channel|>a<|message|>b<|end|>"


@pytest.mark.parametrize(
    "values",
    [byte_pairs({"<|im_end|>": NORMAL}, "smaug-bpe"), sentencepiece({"<|im_end|>": NORMAL})],
    ids=["byte pairs", "sentencepiece"],
)
def test_templates_stops_and_sampling_hold_before_and_after_a_save(load, tmp_path, values):
    """The model is Qwen2, whose usual tokenizer transformers would put in place of the file's."""
    end = len(values["tokenizer.ggml.tokens"]) - 1
    model = load(model_file(values | TEMPLATES | {"general.sampling.temp": 0.7}, "qwen2"))
    model.save(tmp_path)
    ids = tokenizer_of(values).encode(["a 1234"])
    prompts = []
    for loaded in (model, load(tmp_path)):
        assert loaded.tokenize(["a 1234"]) == ids
        for tools, text in ((None, "aa"), (TOOLS, "ba")):
            (reply,) = loaded.chat(MESSAGES, tools=tools, max_tokens=5, logit_bias={end: 100})
            assert (reply.token_ids, reply.text, reply.finish_reason) == ([end], "", "stop")
            assert reply.prompt_token_ids[-1] == end
            assert loaded.tokenizer.decode(reply.prompt_token_ids[:-1]) == text
            prompts.append((tools, reply.prompt_token_ids))
    saved = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert end in saved.eos_token_id
    assert (saved.do_sample, saved.temperature) == (True, 0.7)
    if values["tokenizer.ggml.model"] == "llama":
        pytest.importorskip("transformers", "5.27", reason="5.17 puts no space before a text")
    peer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [peer.encode("a 1234")] == ids
    for tools, prompt in prompts:
        assert peer.apply_chat_template(MESSAGES, tools=tools)["input_ids"] == prompt


def test_the_template_for_tools_is_the_default_where_there_is_no_other():
    tokenizer = tokenizer_of(byte_pairs() | {"tokenizer.chat_template.tool_use": "{{ 'ab' }}"})
    assert tokenizer.decode(tokenizer.chat(MESSAGES)) == "ab"


def test_the_mere_name_of_a_template_is_refused(load):
    model = load(model_file(sentencepiece() | {"tokenizer.chat_template": "mistral-v3"}))
    with pytest.raises(ValueError, match="only the name of the template mistral-v3.*--chat-template"):
        model.chat(MESSAGES)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pre": "tomorrow"}, "tokenizer.ggml.pre='tomorrow'"),
        ({"pre": None}, "lacks tokenizer.ggml.pre.*--pre-tokenizer"),
        ({"model": "rwkv"}, "tokenizer.ggml.model='rwkv'"),
        ({"merges": None}, "lacks tokenizer.ggml.merges"),
        ({"add_bos_token": True}, "needs a bos token"),
    ],
)
def test_a_tokenizer_that_is_not_followed_is_refused_when_text_comes(load, change, cause):
    values = byte_pairs({"<|im_end|>": NORMAL})
    file = model_file(values | {f"tokenizer.ggml.{key}": value for key, value in change.items()})
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = load(file)
    assert model.generate([[1, 2]], max_tokens=5, logit_bias={260: 100})[0].token_ids == [260]
    for call in (lambda: model.generate(["a"]), lambda: model.chat(MESSAGES), lambda: model.tokenize("a")):
        with pytest.raises(ValueError, match=f"{cause}.*must be token ids"):
            call()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"token_type": [1]}, "token_type"),
        ({"tokens": ["a"] * 260}, "'a' more than once"),
        ({"eos_token_id": "last"}, "eos_token_id"),
        ({"tokens": None}, "lacks tokenizer.ggml.tokens"),
    ],
)
def test_a_damaged_vocabulary_is_named(change, cause):
    with pytest.raises(ValueError, match=rf"vocabulary\.gguf.*{cause}"):
        tokenizer_of(byte_pairs() | {f"tokenizer.ggml.{key}": value for key, value in change.items()})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"top_k": 20, "min_p": 0.05}, {"do_sample": True, "top_k": 20, "min_p": 0.05}),
        ({"top_p": 0.949999988079071, "top_k": -2}, {"do_sample": True, "top_p": 0.95, "top_k": 0}),
        ({"temp": 0.0, "top_k": 20, "mirostat": 0}, {}),
        ({"penalty_repeat": 1.5}, {"repetition_penalty": 1.5}),
        ({"penalty_repeat": 1.5, "penalty_last_n": 0}, {}),
        ({"penalty_repeat": 1.0, "penalty_last_n": 64}, {}),
    ],
)
def test_the_sampling_defaults_of_a_file(keys, expected):
    assert generation({f"general.sampling.{key}": value for key, value in keys.items()}) == expected


def test_samplers_that_zoo_lacks_are_refused_until_they_are_dropped(load):
    lacking = {"mirostat": 2, "xtc_probability": 0.5, "penalty_last_n": 64, "sequence": "top_k;temperature"}
    keys = {f"general.sampling.{key}": value for key, value in lacking.items()}
    others = {"general.sampling.penalty_repeat": 1.1, "tokenizer.ggml.suppress_tokens": [3]}
    file = model_file(byte_pairs() | keys | others)
    dropped = dict.fromkeys([*keys, "suppress_tokens"])
    for kept in dropped:
        model = load(file, generation_config={key: None for key in dropped if key != kept})
        with pytest.raises(ValueError, match=kept):
            model.generate([[1]], max_tokens=1)
    assert len(load(file, generation_config=dropped).generate([[1]], max_tokens=2)[0].token_ids) == 2


@pytest.mark.parametrize(
    "values",
    [
        byte_pairs({"<|im_end|>": CONTROL, "über": USER_DEFINED}),
        sentencepiece(),
        text_metadata("gemma4", PIECES, merges=["▁ a"], bos_token_id=1, eos_token_id=2),
    ],
    ids=["byte pairs", "sentencepiece", "gemma4"],
)
def test_an_output_can_be_constrained(load, values):
    (output,) = load(model_file(values)).generate(["a"], json_schema={"const": "a é"}, max_tokens=40)
    assert json.loads(output.text) == "a é"
