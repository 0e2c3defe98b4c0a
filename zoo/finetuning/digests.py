"""Digests of a run's data and model, by which a resumed run can tell that they are still the same.

Runs store these in train.json, so what goes into a digest can never change.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from loaders.files import companions
from loaders.files.atomic_switch import current_folder
from loaders.saving.output_checks import weight_files

_DIGITS = 16
# Weights are too large to read whole, so a digest covers this many evenly spaced parts of each file.
_SAMPLED_PARTS = 64
_BYTES_PER_PART = 4096


def data_digests(records: Iterable[Mapping[str, Any]]) -> tuple[str, str]:
    """Two digests of the records in their order, each as of the JSON of one list.

    The first covers every field. The second covers only the "text" or "messages" where a record has either.
    """
    digests = hashlib.sha256(b"["), hashlib.sha256(b"[")
    separator = ""
    for record in records:
        contents = record.get("text") or record.get("messages") or record
        for digest, value in zip(digests, (record, contents), strict=True):
            digest.update((separator + json.dumps(value, sort_keys=True)).encode())
        separator = ", "
    for digest in digests:
        digest.update(b"]")
    return digests[0].hexdigest()[:_DIGITS], digests[1].hexdigest()[:_DIGITS]


def model_identity(model: str) -> str:
    """A Hub id as it is. For a folder, which may be moved, a digest of its config and some of its weights."""
    location = Path(os.path.expanduser(model))  # a folder, or a GGUF file
    if not location.exists():
        return model
    digest = hashlib.sha256()
    for path in filter(Path.is_file, [location, location / "config.json", *weight_files(location)]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for part in range(_SAMPLED_PARTS):
                file.seek(size * part // _SAMPLED_PARTS)
                digest.update(file.read(_BYTES_PER_PART))
    return f"sha256:{digest.hexdigest()[:_DIGITS]}"


def text_identity(model: str) -> str:
    """A digest of a folder's tokenizer and chat templates, which decide the tokens that are learnt."""
    folder = current_folder(Path(os.path.expanduser(model)))
    digest = hashlib.sha256()
    for name in companions.present(folder, (*companions.TOKENIZER, *companions.TEMPLATES)):
        digest.update(folder.read(name))
    return f"sha256:{digest.hexdigest()[:_DIGITS]}"
