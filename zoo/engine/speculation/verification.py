"""Sampling for a step that holds drafts."""

import numpy as np
from torch import Tensor

from zoo.core.batch import upload
from zoo.engine.sampling.sampler import Sampler
from zoo.engine.sampling.tokens import SampledTokens


def sample_and_verify(sampler: Sampler, logits: Tensor, sampling_rows: np.ndarray) -> SampledTokens:
    """Each sequence samples exactly as it would without drafts, for as long as it samples what was drafted.

    The sequences go in rounds of one token, since penalties and grammars depend on the tokens before.
    """
    slots, positions, input_ids = sampling_rows
    lengths = positions + 1
    # A row holds a draft if it repeats the slot of the row before it.
    is_draft = np.diff(slots, prepend=-1) == 0
    if not is_draft.any():
        return sampler.sample(logits, slots, lengths).wait()
    has_draft_next = np.append(is_draft[1:], False)

    rounds = []
    rows = np.flatnonzero(~is_draft)
    while len(rows):
        tokens = sampler.sample(_select_rows(logits, rows), slots[rows], lengths[rows]).wait()
        rounds.append((rows, tokens))
        goes_on = has_draft_next[rows]
        draft_rows = rows[goes_on] + 1
        is_right = input_ids[draft_rows] == tokens.ids[goes_on]
        rows = draft_rows[is_right]
    return _merge_rounds(rounds)


def _select_rows(logits: Tensor, rows: np.ndarray) -> Tensor:
    if len(rows) == 1:
        return logits[rows[0] : rows[0] + 1]  # a slice needs no copy
    return logits[upload(rows, logits.device)]


def _merge_rounds(rounds: list[tuple[np.ndarray, SampledTokens]]) -> SampledTokens:
    """The tokens of all rounds, in the order of their rows."""
    all_rows = np.sort(np.concatenate([rows for rows, _ in rounds]))
    count = len(all_rows)
    merged = SampledTokens(np.empty(count, np.int64), np.empty(count, np.float32), rows=all_rows)
    for rows, tokens in rounds:
        new_indices = all_rows.searchsorted(rows).tolist()
        merged.ids[new_indices] = tokens.ids
        merged.logprobs[new_indices] = tokens.logprobs
        merged.top_logprobs |= {new_indices[index]: top for index, top in tokens.top_logprobs.items()}
        merged.errors |= {new_indices[index]: error for index, error in tokens.errors.items()}
        merged.unfinished_grammars += [new_indices[index] for index in tokens.unfinished_grammars]
    return merged
