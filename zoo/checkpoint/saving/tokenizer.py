"""A tokenizer's files, with the changes that the program has made to `model.tokenizer`."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loaders.files import companions
from loaders.files.folder import matching
from zoo.text.tokenization.tokenizer import Tokenizer

_SETTINGS = "tokenizer_config.json"


def with_tokenizer_changes(files: Mapping[str, bytes], tokenizer: Tokenizer) -> dict[str, bytes]:
    """`files` are those that `tokenizer` was read from. They stay as they are if it has not changed."""
    changed = dict(files)
    if tokenizer.has_new_tokens:
        changed = _with_tokens(changed, tokenizer)
    if tokenizer.has_new_template:
        changed = _with_templates(changed, tokenizer.backend.chat_template)
    return changed


def _with_tokens(files: dict[str, bytes], tokenizer: Tokenizer) -> dict[str, bytes]:
    backend = tokenizer.backend
    # Older files repeat the tokens, and transformers would prefer them to the new ones.
    files = _without(files, ["special_tokens_map.json", "added_tokens.json"])
    if not backend.is_fast:  # its vocabulary's own file cannot hold added tokens
        added = {
            str(token_id): token.__getstate__() for token_id, token in backend.added_tokens_decoder.items()
        }
        return _with_settings(files, added_tokens_decoder=added, **backend.special_tokens_map)
    with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
        backend.save_pretrained(folder)
        return files | {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def _with_templates(files: dict[str, bytes], template: str | Mapping[str, str] | None) -> dict[str, bytes]:
    files = _without(files, companions.TEMPLATES)
    files = _with_settings(files, chat_template=None)
    named = {"default": template} if isinstance(template, str) else template or {}
    for name, text in named.items():
        file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
        files[file] = text.encode()
    return files


def _with_settings(files: dict[str, bytes], **changes: Any) -> dict[str, bytes]:
    settings = json.loads(files.get(_SETTINGS, b"{}")) | changes
    return files | {_SETTINGS: json.dumps(settings, indent=2).encode()}


def _without(files: dict[str, bytes], patterns: Any) -> dict[str, bytes]:
    dropped = set()
    for pattern in patterns:
        dropped.update(matching(files, pattern))
    return {name: data for name, data in files.items() if name not in dropped}
