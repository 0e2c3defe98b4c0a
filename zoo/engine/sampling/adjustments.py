"""Biases and penalties, for all rows of a step at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.core.batch import upload
from zoo.engine.sampling.params import BIAS, SamplingParams
from zoo.engine.uploads import UploadCache

# Finite, so that a banned token can still be drawn if a grammar allows no other.
BANNED = -1e30
_MOST_KEPT_ENTRIES = 2**16  # a device keeps several steps' biases, which must stay small
_IN_PROMPT = 1  # the low bit of a count, whose other bits count the output


class _Bias(NamedTuple):
    tokens: np.ndarray
    values: np.ndarray
    lapse: float  # the length of the sequence from which it no longer holds


class Biases:
    """`logit_bias`, and a ban on the stop tokens until `min_tokens`. A row costs only its own entries."""

    def __init__(self, device: torch.device, seats: int) -> None:
        self.device = device
        self._upload = UploadCache(device)
        self._used = np.zeros(seats, bool)
        self._biases: list[list[_Bias]] = [[] for _ in range(seats)]

    def admit(self, seat: int, params: SamplingParams, prompt_length: int, stop_ids: Sequence[int]) -> None:
        biases = []
        if params.logit_bias:
            given = np.frombuffer(params.logit_bias, BIAS)
            biases.append(_Bias(given["token"].astype(np.int64), given["bias"].clip(min=BANNED), np.inf))
        if params.min_tokens and stop_ids:
            bans = np.full(len(stop_ids), BANNED, np.float32)
            biases.append(_Bias(np.array(stop_ids, np.int64), bans, prompt_length + params.min_tokens))
        self._biases[seat] = biases
        self._used[seat] = bool(biases)

    def apply(self, scores: Tensor, seats: np.ndarray, lengths: np.ndarray) -> Tensor:
        places = []
        values = []
        for row in self._used[seats].nonzero()[0].tolist():
            for bias in self._biases[seats[row]]:
                if lengths[row] < bias.lapse:
                    places.append(bias.tokens + row * scores.shape[1])
                    values.append(bias.values)
        if not places:
            return scores
        biased = scores.flatten().scatter_add(0, self._joined(places), self._joined(values))
        return biased.view(scores.shape)

    def _joined(self, arrays: list[np.ndarray]) -> Tensor:
        joined = np.concatenate(arrays)
        return self._upload(joined) if len(joined) <= _MOST_KEPT_ENTRIES else upload(joined, self.device)


class Penalties:
    """The repetition penalty is over the prompt and the output. The other two are over the output."""

    def __init__(self, device: torch.device, seats: int, vocabulary: int) -> None:
        self.device, self.vocabulary = device, vocabulary
        self._repeats, self._counted = np.zeros((2, seats), bool)
        self._settings = torch.zeros(seats, 3, device=device)
        self._counts: Tensor | None = None  # int32 [seats, vocabulary], once any request has a penalty

    def admit(self, seat: int, params: SamplingParams, history: np.ndarray, prompt_length: int) -> None:
        self._repeats[seat] = params.repetition_penalty != 1
        self._counted[seat] = bool(params.presence_penalty or params.frequency_penalty)
        if self._counts is None:
            if not params.has_penalty:
                return
            self._counts = torch.zeros(
                len(self._repeats), self.vocabulary, dtype=torch.int32, device=self.device
            )
            self._settings[:, 0] = 1
        own = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
        self._settings[seat] = upload(np.array(own, np.float32), self.device)
        if params.has_penalty:
            counts = 2 * np.bincount(history[prompt_length:], minlength=self.vocabulary).astype(np.int32)
            # An image's placeholder may lie past what the head predicts.
            counts[history[history < self.vocabulary]] |= _IN_PROMPT
            self._counts[seat] = upload(counts, self.device)

    def apply(self, scores: Tensor, seats: np.ndarray, rows: Tensor) -> Tensor:
        """`rows` are the seats, on the device."""
        repeats, counted = self._repeats[seats].any(), self._counted[seats].any()
        if self._counts is None or not (repeats or counted):
            return scores
        counts = self._counts.index_select(0, rows)
        repetition, presence, frequency = self._settings[rows].T[:, :, None]
        if repeats:
            penalized = torch.where(scores > 0, scores / repetition, scores * repetition)
            scores = torch.where(counts > 0, penalized, scores)
        if counted:
            times = counts >> 1
            scores = scores - frequency * times - presence * (times > 0)
        return scores

    def note(self, rows: Tensor, ids: Tensor) -> None:
        if self._counts is not None:
            self._counts.view(-1)[rows * self.vocabulary + ids] += 2
