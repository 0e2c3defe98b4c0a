"""The tables in llama.cpp's source, parsed from its text."""

import json
import re
from functools import cache

from benchmarks.peers import llama_cpp_source

_STRING = r'"((?:[^"\\]|\\.)*)"'


@cache
def source(name="src/llama-vocab.cpp"):
    return (llama_cpp_source() / name).read_text(encoding="utf-8")


def _between(text, start, stop):
    return text.split(start, 1)[1].split(stop, 1)[0]


def _unescaped(literal):
    return json.loads(f'"{literal}"')


def tokenizer_models():
    return set(re.findall(f"tokenizer_model == {_STRING}", source()))


@cache
def pre_tokenizers():
    """For each name, the statements that it leads to, such as `{"pre_type": ..., "add_bos": "true"}`."""
    chain = _between(source(), "if (tokenizer_pre.empty())", "unknown pre-tokenizer type")
    table = {}
    for branch in chain.split("} else if (")[1:]:
        condition, body = branch.split("{", 1)
        for name in re.findall(_STRING, condition):
            table[name] = dict(re.findall(r"([\w.]+) += (\w+);", body))
    return table


@cache
def _cases():
    """The statements of the switch that picks patterns, for each type of pre-tokenizer."""
    switch = _between(source(), "switch (vocab.get_pre_type())", "std::vector<std::string> regex_exprs;")
    switch = switch.replace("default:", "case LLAMA_VOCAB_PRE_TYPE_DEFAULT:")
    return {kind: case for case in switch.split("break;") for kind in re.findall(r"case (\w+):", case)}


def _case(name):
    return _cases()[pre_tokenizers()[name]["pre_type"]]


def patterns(name):
    return [_unescaped(literal) for literal in re.findall(rf"^ +{_STRING}", _case(name), re.MULTILINE)]


def original_patterns(name):
    """Those of the model's own tokenizer, which the source quotes where it only approximates them."""
    if name == "kimi-k2":
        return [_between(source("src/unicode.cpp"), "(from tokenization_kimi.py):\n// ", "\n")]
    return [_unescaped(literal) for literal in re.findall(rf"^ +// ?{_STRING}", _case(name), re.MULTILINE)]


def is_byte_level(name):
    return "byte_encode = false" not in _case(name)


def _spellings(text):
    return set(re.findall(rf"t\.first == {_STRING}", text))


def stop_spellings():
    return _spellings(_between(source(), "special_eog_ids.clear();", "special_eog_ids.insert(t.second);"))


def shown_spellings():
    return _spellings(
        _between(source(), "always render these tokens", "attr = LLAMA_TOKEN_ATTR_USER_DEFINED")
    )


def role_spellings():
    """For each role that is found by its spelling, such as `fim_pad`."""
    found = re.findall(
        r"if \(special_(\w+)_id == LLAMA_TOKEN_NULL\) \{(.*?)special_\1_id =", source(), re.DOTALL
    )
    return {role: _spellings(test) for role, test in found}


def stopping_roles():
    return set(re.findall(r"special_eog_ids\.insert\(special_(\w+)_id\)", source()))


def keys():
    """Each metadata key by the name of its constant. `%s` stands for the architecture."""
    return dict(re.findall(rf"\{{ (LLM_KV_\w+), +{_STRING}", source("src/llama-arch.cpp")))


def keys_read_in(text):
    return {keys()[name] for name in re.findall(r"LLM_KV_\w+", text) if name in keys()}
