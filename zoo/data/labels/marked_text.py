"""Showing a user which of a sample's tokens are learnt."""

from collections.abc import Mapping
from itertools import groupby
from os.path import commonprefix
from typing import Any

from zoo.text.prompts import PromptReader, one_row
from zoo.training.samples import MASKED


def marked_text(sample: Mapping[str, Any], prompt_reader: PromptReader) -> str:
    """A sample's text, special tokens included, with what is learnt between ⟦ and ⟧."""
    if not isinstance(sample, Mapping) or not {"input_ids", "labels"} <= sample.keys():
        raise ValueError(f"sample must be a dict with input_ids and labels, not {sample!r:.80}")
    ids = one_row(sample["input_ids"], "the sample's input_ids")
    labels = one_row(sample["labels"], "the sample's labels")
    learnt = [False, *(label != MASKED for label in labels[1:])]  # nothing predicts the first token

    pieces = []
    earlier_text = ""
    end = 0
    for is_learnt, run in groupby(learnt):
        end += len(list(run))
        # Decode from the start each time, since a token's text depends on the tokens before it.
        text = _decode(ids[:end], prompt_reader)
        piece = text.removeprefix(commonprefix([earlier_text, text]))
        pieces.append(f"⟦{piece}⟧" if is_learnt else piece)
        earlier_text = text
    return "".join(pieces)


def _decode(ids: list[int], prompt_reader: PromptReader) -> str:
    if not prompt_reader.has_tokenizer:
        return " ".join(map(str, ids))
    backend = prompt_reader.tokenizer.backend
    return backend.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
