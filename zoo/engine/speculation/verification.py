"""Drawing tokens for a step that holds drafts."""

import numpy as np
from torch import Tensor

from zoo.core.batch import upload
from zoo.engine.sampling.sampler import Sampler
from zoo.engine.sampling.tokens import SampledTokens


def verified(sampler: Sampler, logits: Tensor, drawing: np.ndarray) -> SampledTokens:
    """Each seat draws exactly as it would without drafts, for as long as it draws what was drafted.

    The seats go in rounds of one token, since penalties and grammars depend on the tokens before.
    """
    seats, positions, inputs = drawing
    if not (is_draft := np.append(np.diff(seats, prepend=-1) == 0, False)).any():
        return sampler(logits, seats, positions + 1).wait()
    rows, rounds = np.flatnonzero(~is_draft[:-1]), []
    while len(rows):
        own = logits[rows[0] : rows[0] + 1] if len(rows) == 1 else logits[upload(rows, logits.device)]
        tokens = sampler(own, seats[rows], positions[rows] + 1).wait()
        rounds.append((rows, tokens))
        goes_on = is_draft[rows + 1]
        rows = (rows[goes_on] + 1)[inputs[rows[goes_on] + 1] == tokens.ids[goes_on]]
    kept = np.sort(np.concatenate([rows for rows, _ in rounds]))
    joined = SampledTokens(np.empty(len(kept), np.int64), np.empty(len(kept), np.float32), rows=kept)
    for rows, tokens in rounds:
        places = kept.searchsorted(rows).tolist()
        joined.ids[places], joined.logprobs[places] = tokens.ids, tokens.logprobs
        joined.top |= {places[row]: top for row, top in tokens.top.items()}
        joined.errors |= {places[row]: error for row, error in tokens.errors.items()}
        joined.unmet += [places[row] for row in tokens.unmet]
    return joined
