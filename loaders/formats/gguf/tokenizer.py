"""The tokenizer, chat templates and stop tokens inside a GGUF file, as the files that transformers reads."""

import json
import re
from typing import Any

from loaders.files.fields import Fields
from loaders.formats.gguf import pipelines
from loaders.formats.gguf.container import Container
from loaders.formats.gguf.generation import generation_config
from loaders.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from loaders.formats.gguf.vocabulary import PREFIX, TokenType, Vocabulary
from loaders.formats.vocabularies import REFUSAL_FIELD

_MODELS = ("llama", "gpt2", "gemma4", "bert")
_TEMPLATE = "tokenizer.chat_template"
_TEMPLATE_NAME = re.compile(r"[\w.-]+")  # such as mistral-v3, in place of a template
_QWEN2 = PRE_TOKENIZERS["qwen2"]


def tokenizer_files(container: Container) -> dict[str, bytes]:
    """A tokenizer that zoo cannot follow gets no vocabulary, and the reason in its config."""
    fields = Fields(container.metadata, str(container.path))
    files = {}
    stops = []
    if fields.text(f"{PREFIX}model", "none") not in ("none", "no_vocab"):
        vocabulary = Vocabulary(fields)
        stops = vocabulary.stops
        settings: dict[str, Any] = {"chat_template": _chat_templates(fields)}
        if refusal := _refusal(vocabulary):
            settings[REFUSAL_FIELD] = f"{container.path.name} {refusal}"
        else:
            settings |= _named_tokens(vocabulary) | _class_settings(vocabulary)
            if vocabulary.model == "llama":
                files["tokenizer.model"] = pipelines.sentencepiece(vocabulary)
                settings |= _sentencepiece_settings(vocabulary)
            else:
                files["tokenizer.json"] = json.dumps(_pipeline(vocabulary)).encode()
        files["tokenizer_config.json"] = json.dumps(settings).encode()
    if generation := generation_config(fields, stops):
        files["generation_config.json"] = json.dumps(generation).encode()
    return files


def _pre_tokenizer_name(vocabulary: Vocabulary) -> str:
    return "gemma4" if vocabulary.model == "gemma4" else vocabulary.fields.text(f"{PREFIX}pre", "")


def _refusal(vocabulary: Vocabulary) -> str | None:
    """What in the file keeps zoo from giving a text the ids that the model was trained on."""
    if vocabulary.model not in _MODELS:
        return f"has {PREFIX}model={vocabulary.model!r}, but zoo follows only {', '.join(_MODELS)}"
    if vocabulary.model in ("gpt2", "gemma4"):
        name = _pre_tokenizer_name(vocabulary)
        if not name:
            return (
                f"lacks {PREFIX}pre, which says how a text is split into words (convert the model again, or "
                "give the name to `gguf-new-metadata --pre-tokenizer`)"
            )
        if name not in PRE_TOKENIZERS:
            return f"has {PREFIX}pre={name!r}, which zoo does not know"
        if vocabulary.fields.get(f"{PREFIX}merges") is None:
            return f"lacks {PREFIX}merges"
    needed = ["unknown", "bos", "separator"] if vocabulary.model == "bert" else []
    needed += [role for role in ("bos", "eos") if vocabulary.flag(f"add_{role}_token")]
    for role in needed:
        if role not in vocabulary.roles:
            return f"needs a {role} token, but gives no id for one"
    return None


def _pipeline(vocabulary: Vocabulary) -> dict[str, Any]:
    roles = vocabulary.roles
    if vocabulary.model == "bert":
        return pipelines.word_pieces(vocabulary, [roles["bos"]], [roles["separator"]])
    pre_tokenizer = PRE_TOKENIZERS[_pre_tokenizer_name(vocabulary)]
    adds_bos = vocabulary.flag("add_bos_token", pre_tokenizer.adds_bos)
    adds_bos |= pre_tokenizer is PRE_TOKENIZERS["gemma4"]  # it needs one, though its first files deny that
    before = [roles["bos"]] if adds_bos and "bos" in roles else []
    after = [roles["eos"]] if vocabulary.flag("add_eos_token") else []
    return pipelines.byte_pairs(vocabulary, pre_tokenizer, before, after)


def _class_settings(vocabulary: Vocabulary) -> dict[str, Any]:
    """What keeps transformers from opening a saved folder with the usual tokenizer of its architecture."""
    architecture = vocabulary.fields.text("general.architecture", "")
    settings: dict[str, Any] = {}
    if vocabulary.model != "llama":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    elif architecture.startswith("qwen"):
        settings["tokenizer_class"] = "SentencePieceTokenizer"  # it has no such class, so the file decides
    is_usual = vocabulary.model == "gpt2" and PRE_TOKENIZERS[_pre_tokenizer_name(vocabulary)] is _QWEN2
    if architecture == "qwen2" and not is_usual:
        # For Qwen2 it overrides the named class, unless there is a map of classes. This one names no code.
        settings["auto_map"] = {"AutoTokenizer": ["", None]}
    return settings


def _sentencepiece_settings(vocabulary: Vocabulary) -> dict[str, Any]:
    added = vocabulary.added_tokens()
    # The library finds user-defined tokens by itself, but begins no new word and strips no space after one.
    if not vocabulary.flag("add_space_prefix", True):
        added = {token: entry for token, entry in added.items() if entry["special"] or entry["rstrip"]}
    return {
        "add_bos_token": vocabulary.flag("add_bos_token", True),
        "add_eos_token": vocabulary.flag("add_eos_token"),
        "added_tokens_decoder": added,
    }


def _named_tokens(vocabulary: Vocabulary) -> dict[str, Any]:
    """transformers makes these special, so it is told of none that is a piece of ordinary text."""
    names = {"bos": "bos_token", "eos": "eos_token", "padding": "pad_token", "unknown": "unk_token"}
    named = {}
    for role, name in names.items():
        token = vocabulary.roles.get(role)
        if token is None:
            continue
        text = vocabulary.tokens[token]
        is_special = vocabulary.types[token] in (TokenType.CONTROL, TokenType.UNKNOWN)
        # Old converters typed every token as normal, and templates need the two ends.
        if is_special or (role in ("bos", "eos") and len(text) > 1):
            named[name] = text
    return named


def _chat_templates(fields: Fields) -> str | list[dict[str, str]] | None:
    """The one template, or several with their names. `tool_use` is the default too, if that is missing."""
    templates = {}
    for key in fields.fields:
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            name = key.removeprefix(_TEMPLATE).removeprefix(".") or "default"
            templates[name] = fields.text(key)
    if "tool_use" in templates and templates.get("default", "") in ("", "chatml"):
        templates["default"] = templates["tool_use"]
    templates = {name: _runnable(source) for name, source in templates.items() if source}
    if templates.keys() <= {"default"}:
        return templates.get("default")
    return [{"name": name, "template": source} for name, source in templates.items()]


def _runnable(source: str) -> str:
    """The name of a template that is built into llama.cpp would be rendered as itself, for any messages."""
    if not _TEMPLATE_NAME.fullmatch(source):
        return source
    message = (
        f"the GGUF file holds only the name of the template {source}, which is built into llama.cpp; "
        "give the template itself to `gguf-new-metadata --chat-template`"
    )
    return f"{{{{ raise_exception({message!r}) }}}}"
