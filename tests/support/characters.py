"""A tiny model whose tokens are characters, so that a sample can be written as its text."""

import json
import re
import shutil
import string
from functools import cache

import tokenizers
import transformers

from tests.support.families import tiny
from tests.support.tiny import new_folder

END = "~"
TURNS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}~{% endfor %}"
TEMPLATE = TURNS + "{{ 'a:' if add_generation_prompt }}"


def chat(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


@cache
def folder(template=TEMPLATE, merge=None, stop=None):
    """`merge` is two characters that make a token, and `stop` is the config's EOS. ^ and ` are special."""
    path = shutil.copytree(tiny("llama").folder, new_folder() / "model")
    vocabulary = {token: index for index, token in enumerate([*string.printable, merge or "<unknown>"])}
    merges = [tuple(merge)] if merge else []
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token=merge or "<unknown>"))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(["^", "`"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=template
    ).save_pretrained(path)
    if stop:
        (path / "generation_config.json").write_text(json.dumps({"eos_token_id": ids(stop)[0]}))
    return path


def ids(text):
    return [string.printable.index(character) for character in text]


def labelled(shown):
    """A sample from its text, where what is learnt lies between ⟦ and ⟧."""
    parts = [ids(part) for part in re.split("[⟦⟧]", shown)]
    return {
        "input_ids": [token for part in parts for token in part],
        "labels": [token if place % 2 else -100 for place, part in enumerate(parts) for token in part],
    }
