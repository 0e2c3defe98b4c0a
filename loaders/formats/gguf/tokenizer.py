"""The tokenizer, chat templates and stop tokens inside a GGUF file, as the files that transformers reads.

transformers' own `convert_gguf_tokenizer` does not serve. It silently takes GPT-2's pattern for a
pre-tokenizer that it does not know, and gives other ids than llama.cpp even for Llama 2 and Llama 3.
"""

import json
import re
from typing import Any

from loaders.files.fields import Fields
from loaders.formats.gguf import pipelines
from loaders.formats.gguf.container import Container
from loaders.formats.gguf.generation import generation_config
from loaders.formats.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from loaders.formats.gguf.vocabulary import PREFIX, TokenType, Vocabulary
from loaders.formats.vocabularies import REFUSAL_FIELD

# The values of `tokenizer.ggml.model`: SentencePiece, BPE over bytes, BPE over characters, and WordPiece.
_SUPPORTED_MODELS = ("llama", "gpt2", "gemma4", "bert")
_TEMPLATE_KEY = "tokenizer.chat_template"
_BUILT_IN_TEMPLATE_NAME = re.compile(r"[\w.-]+")  # such as mistral-v3
# The field of `tokenizer_config.json` for each role.
_ROLE_SETTINGS = {"bos": "bos_token", "eos": "eos_token", "padding": "pad_token", "unknown": "unk_token"}


def tokenizer_files(container: Container) -> dict[str, bytes]:
    """The contents of each file, by name."""
    fields = Fields(container.metadata, str(container.path))
    files = {}
    stops = []
    if fields.text(f"{PREFIX}model", "none") not in ("none", "no_vocab"):
        vocabulary = Vocabulary(fields)
        files = _vocabulary_files(vocabulary, container.path.name)
        stops = vocabulary.stops
    if generation := generation_config(fields, stops):
        files["generation_config.json"] = _as_json(generation)
    return files


def _vocabulary_files(vocabulary: Vocabulary, gguf_name: str) -> dict[str, bytes]:
    """The vocabulary and its config. One that zoo cannot follow gets only a config, with the reason."""
    files = {}
    settings: dict[str, Any] = {"chat_template": _chat_templates(vocabulary.fields)}
    if refusal := _refusal(vocabulary):
        settings[REFUSAL_FIELD] = f"{gguf_name} {refusal}"
    else:
        settings |= _special_token_settings(vocabulary)
        settings |= _class_settings(vocabulary)
        if vocabulary.model == "llama":
            files["tokenizer.model"] = pipelines.sentencepiece_model(vocabulary)
            settings |= _sentencepiece_settings(vocabulary)
        else:
            files["tokenizer.json"] = _as_json(_pipeline(vocabulary))
    files["tokenizer_config.json"] = _as_json(settings)
    return files


def _as_json(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode()


def _pre_tokenizer_name(vocabulary: Vocabulary) -> str:
    if vocabulary.model == "gemma4":
        return "gemma4"
    return vocabulary.fields.text(f"{PREFIX}pre", "")


def _pre_tokenizer(vocabulary: Vocabulary) -> PreTokenizer:
    return PRE_TOKENIZERS[_pre_tokenizer_name(vocabulary)]


def _refusal(vocabulary: Vocabulary) -> str | None:
    """What in the file keeps zoo from giving a text the ids that the model was trained on, if anything."""
    if vocabulary.model not in _SUPPORTED_MODELS:
        return f"has {PREFIX}model={vocabulary.model!r}, but zoo follows only {', '.join(_SUPPORTED_MODELS)}"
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
    needed_roles = ["unknown", "bos", "separator"] if vocabulary.model == "bert" else []
    needed_roles += [role for role in ("bos", "eos") if vocabulary.flag(f"add_{role}_token")]
    for role in needed_roles:
        if role not in vocabulary.roles:
            return f"needs a {role} token, but gives no id for one"
    return None


def _pipeline(vocabulary: Vocabulary) -> dict[str, Any]:
    """The fields of `tokenizer.json`."""
    roles = vocabulary.roles
    if vocabulary.model == "bert":
        return pipelines.wordpiece_pipeline(vocabulary, prefix=[roles["bos"]], suffix=[roles["separator"]])
    pre_tokenizer = _pre_tokenizer(vocabulary)
    adds_bos = vocabulary.flag("add_bos_token", pre_tokenizer.adds_bos)
    if pre_tokenizer is PRE_TOKENIZERS["gemma4"]:
        adds_bos = True  # Gemma 4 needs a BOS token, though some of its files say otherwise
    prefix = [roles["bos"]] if adds_bos and "bos" in roles else []
    suffix = [roles["eos"]] if vocabulary.flag("add_eos_token") else []
    return pipelines.bpe_pipeline(vocabulary, pre_tokenizer, prefix, suffix)


def _class_settings(vocabulary: Vocabulary) -> dict[str, Any]:
    """Settings that keep transformers from opening a saved folder with its architecture's usual tokenizer."""
    architecture = vocabulary.fields.text("general.architecture", "")
    settings: dict[str, Any] = {}
    if vocabulary.model != "llama":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    elif architecture.startswith("qwen"):
        # transformers has no class of this name, and so goes by the vocabulary's file.
        settings["tokenizer_class"] = "SentencePieceTokenizer"
    is_qwen2_tokenizer = vocabulary.model == "gpt2" and _pre_tokenizer(vocabulary) is PRE_TOKENIZERS["qwen2"]
    if architecture == "qwen2" and not is_qwen2_tokenizer:
        # For Qwen2, transformers ignores `tokenizer_class` unless there is an `auto_map`.
        # This one names no code.
        settings["auto_map"] = {"AutoTokenizer": ["", None]}
    return settings


def _sentencepiece_settings(vocabulary: Vocabulary) -> dict[str, Any]:
    added = vocabulary.added_tokens()
    # SentencePiece finds user-defined tokens by itself, but begins no new word and strips no space after one.
    # So they are listed as added tokens only where llama.cpp does one of those.
    if not vocabulary.flag("add_space_prefix", True):
        added = {token: entry for token, entry in added.items() if entry["special"] or entry["rstrip"]}
    return {
        "add_bos_token": vocabulary.flag("add_bos_token", True),
        "add_eos_token": vocabulary.flag("add_eos_token"),
        "added_tokens_decoder": added,
    }


def _special_token_settings(vocabulary: Vocabulary) -> dict[str, Any]:
    """`bos_token` and the like. transformers makes these special, so a piece of ordinary text is left out."""
    settings = {}
    for role, setting in _ROLE_SETTINGS.items():
        token = vocabulary.roles.get(role)
        if token is None:
            continue
        text = vocabulary.tokens[token]
        is_special = vocabulary.types[token] in (TokenType.CONTROL, TokenType.UNKNOWN)
        # Old converters typed every token as normal, and templates need BOS and EOS all the same.
        is_mistyped = role in ("bos", "eos") and len(text) > 1
        if is_special or is_mistyped:
            settings[setting] = text
    return settings


def _chat_templates(fields: Fields) -> str | list[dict[str, str]] | None:
    """The one template, or several with their names. `tool_use` is the default too, if that is missing."""
    templates = {}
    for key in fields.fields:
        if key == _TEMPLATE_KEY:
            templates["default"] = fields.text(key)
        elif key.startswith(f"{_TEMPLATE_KEY}."):
            name = key.removeprefix(f"{_TEMPLATE_KEY}.") or "default"
            templates[name] = fields.text(key)
    if "tool_use" in templates and templates.get("default", "") in ("", "chatml"):
        templates["default"] = templates["tool_use"]
    templates = {name: _as_jinja(source) for name, source in templates.items() if source}
    if templates.keys() <= {"default"}:
        return templates.get("default")
    return [{"name": name, "template": source} for name, source in templates.items()]


def _as_jinja(source: str) -> str:
    """A file may hold only the name of a template that is built into llama.cpp.

    Jinja would render that name as itself, for any messages, so it becomes a template that raises.
    """
    if not _BUILT_IN_TEMPLATE_NAME.fullmatch(source):
        return source
    message = (
        f"the GGUF file holds only the name of the template {source}, which is built into llama.cpp; "
        "give the template itself to `gguf-new-metadata --chat-template`"
    )
    return f"{{{{ raise_exception({message!r}) }}}}"
