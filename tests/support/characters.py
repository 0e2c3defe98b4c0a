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
    """Messages in which the user and the assistant take turns."""
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


@cache
def folder(template=TEMPLATE, merge=None, stop=None):
    """The model's folder. Its tokenizer's EOS is ~, and ^ and ` are special tokens.

    `merge` is two characters that make one token, and `stop` is the generation config's EOS.
    """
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
    sample = {"input_ids": [], "labels": []}
    for position, part in enumerate(parts):
        is_learnt = position % 2 == 1
        sample["input_ids"] += part
        sample["labels"] += part if is_learnt else [-100] * len(part)
    return sample
