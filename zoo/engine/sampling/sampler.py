"""Samples a token for every row of a step at once, each by its own request's settings."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from zoo.engine.sampling.adjustments import Biases, Penalties
from zoo.engine.sampling.constraints import Constraints
from zoo.engine.sampling.params import SamplingParams
from zoo.engine.sampling.tokens import PendingTokens, TopTokens
from zoo.engine.uploads import UploadCache
from zoo.kernels.interface import Kernels
from zoo.kernels.softmax import Softmax

_FLOAT32 = torch.finfo(torch.float32)
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P = range(4)  # the columns of the settings
_MAX_SHARED_TOP_K = 1024
_SEED_BYTES = 7  # so that a seed plus a length is still a positive int64


class Sampler:
    """Keeps each slot's settings, and what its penalties and its grammar remember."""

    def __init__(self, kernels: Kernels, device: torch.device, slot_count: int, vocab_size: int) -> None:
        self.kernels = kernels
        self.device = device
        self.vocab_size = vocab_size
        self.biases = Biases(device, slot_count)
        self.penalties = Penalties(device, slot_count, vocab_size)
        self.constraints = Constraints(device, slot_count, vocab_size)
        # A drafter may leave out a sequence's first tokens. They still count towards the seed of its noise.
        self.skipped_tokens = np.zeros(slot_count, np.int64)
        self._settings = np.zeros((slot_count, 4))
        self._top_counts = np.zeros(slot_count, np.int64)
        self._is_plain_greedy = np.ones(slot_count, bool)
        self._base_seeds = np.zeros(slot_count, np.int64)
        self._rng = np.random.default_rng()
        self._upload = UploadCache(device)

    def admit(
        self,
        slot: int,
        params: SamplingParams,
        noise_name: str | None,
        history: np.ndarray,
        prompt_length: int = 0,
        stop_ids: Sequence[int] = (),
    ) -> None:
        """Set up a slot for a new sequence. The arguments are those of an `Admission`."""
        top_k = params.top_k if 0 < params.top_k < self.vocab_size else 0
        self._settings[slot] = (params.temperature, top_k, params.top_p, params.min_p)
        self._top_counts[slot] = params.top_logprobs
        self._is_plain_greedy[slot] = params.is_plain_greedy
        self._base_seeds[slot] = (
            self._rng.integers(256**_SEED_BYTES) if noise_name is None else _seed_of(noise_name)
        )
        self.biases.admit(slot, params, prompt_length, stop_ids)
        self.penalties.admit(slot, params, history, prompt_length)
        self.constraints.admit(slot, params.grammar, stop_ids, output=history[prompt_length:])

    def sample(self, logits: Tensor, slots: np.ndarray, lengths: np.ndarray) -> PendingTokens:
        """Each row's token, and its log-prob after temperature but before any filter, penalty or mask.

        `lengths` are those of the sequences so far. A row's noise depends only on its length and its seed.
        """
        if self._is_plain_greedy[slots].all():
            return PendingTokens(*self.kernels.greedy(logits))

        device_slots = self._upload(slots)
        settings = self._settings[slots]
        is_random = settings[:, _TEMPERATURE] > 0
        temperatures = settings[:, _TEMPERATURE].clip(_FLOAT32.tiny, _FLOAT32.max)
        settings[:, _TEMPERATURE] = np.where(is_random, temperatures, 1)  # a greedy row's log-probs take 1
        # The last axis lets each setting broadcast over the vocabulary.
        device_settings = self._upload(settings.astype(np.float32))[:, :, None]

        scores = self.biases.apply(logits, slots, lengths)
        scores = self.penalties.apply(scores, slots, device_slots)
        scores, grammar_states = self.constraints.apply(scores, slots)

        if is_random.all():
            ids = self._race(scores, settings, device_settings, self._seeds(slots, lengths))
        else:
            ids = self.kernels.greedy(scores)[0][:, None]
            if is_random.any():
                rows = self._upload(np.flatnonzero(is_random))
                seeds = self._seeds(slots[is_random], lengths[is_random])
                ids[rows] = self._race(scores[rows], settings[is_random], device_settings[rows], seeds)
        # A row that is not finite may give any id. Its log-prob is NaN, which fails its request.
        ids = ids.clamp(0, self.vocab_size - 1)
        self.penalties.count_sampled(device_slots, ids.flatten())

        softmax = self.kernels.softmax(logits, device_settings[:, _TEMPERATURE, 0])
        logprobs = softmax.logprobs(logits.gather(-1, ids)).flatten()
        top = self._top_tokens(logits, softmax, slots)
        tokens = PendingTokens(ids.flatten(), logprobs, top, grammar_states)
        self.constraints.advance(slots, tokens)
        return tokens

    def _top_tokens(self, logits: Tensor, softmax: Softmax, slots: np.ndarray) -> TopTokens | None:
        counts = self._top_counts[slots]
        rows = counts.nonzero()[0]
        if not len(rows):
            return None
        if len(rows) < len(slots):
            device_rows = self._upload(rows)
            logits = logits[device_rows]
            softmax = softmax.of_rows(device_rows)
        top_logits, top_ids = logits.topk(int(counts.max()))
        return TopTokens(rows, counts[rows], top_ids, softmax.logprobs(top_logits))

    def _seeds(self, slots: np.ndarray, lengths: np.ndarray) -> Tensor:
        """A sequence's seed rises by one with each token, which the counter-based generator allows."""
        return self._upload.counters(self._base_seeds[slots] + self.skipped_tokens[slots] + lengths)

    def _race(self, scores: Tensor, settings: np.ndarray, device_settings: Tensor, seeds: Tensor) -> Tensor:
        """Each row's token with the most probability per unit of exponential noise, which is an exact sample.

        Unlike a search of the cumulative sum, this differs between layouts only in a near tie.
        The filters rank tokens by `scores`, since a huge temperature makes their probabilities all equal.
        """
        # The maximum is subtracted first, so that a tiny temperature cannot overflow.
        scaled = (scores - scores.amax(-1, keepdim=True)).div_(device_settings[:, _TEMPERATURE])
        if settings[:, _TOP_K].any():
            top_k = settings[:, _TOP_K].astype(np.int64)
            least_score = _kth_largest(scores, top_k, device_settings[:, _TOP_K].long())
            scaled.masked_fill_(scores < least_score, -torch.inf)
        probabilities = scaled.softmax(-1)

        exponential = self.kernels.uniform(seeds, scores.shape[1]).log_().neg_()
        speeds = probabilities / exponential  # a token that a filter removes gets -1
        if settings[:, _MIN_P].any():
            least_probability = device_settings[:, _MIN_P] * probabilities.amax(-1, keepdim=True)
            speeds.masked_fill_(probabilities < least_probability, -1)

        if (settings[:, _TOP_P] == 1).all():
            return speeds.argmax(-1, keepdim=True)
        return self._fastest_in_nucleus(speeds, scores, probabilities, device_settings[:, _TOP_P])

    def _fastest_in_nucleus(
        self, speeds: Tensor, scores: Tensor, probabilities: Tensor, top_p: Tensor
    ) -> Tensor:
        """Each row's fastest token among those that `top_p` keeps, with no sort.

        A winner outside the nucleus rules out itself and all less likely tokens, and the rest race on.
        """
        # A tiny top_p still keeps the likeliest token, and 1 keeps all tokens however the sum rounds.
        top_p = top_p.clamp(min=1e-30).masked_fill(top_p == 1, torch.inf)
        # The order of a sum depends on the batch, which `exact` must not show.
        sum_dtype = torch.float64 if self.kernels.exact else None
        while True:
            winners = speeds.argmax(-1, keepdim=True)
            is_likelier = scores > scores.gather(-1, winners)
            is_outside = (probabilities * is_likelier).sum(-1, keepdim=True, dtype=sum_dtype) >= top_p
            if not is_outside.any():
                return winners
            speeds.masked_fill_(is_outside & ~is_likelier, -1)


def _kth_largest(scores: Tensor, top_k: np.ndarray, device_top_k: Tensor) -> Tensor:
    """Each row's `top_k`-th largest score, or minus infinity where `top_k` is 0."""
    # The rows share one search. A large top_k would make that a sort for them all, so it gets its own.
    is_large = top_k > _MAX_SHARED_TOP_K
    shared_k = int(top_k.max(initial=1, where=~is_large))
    columns = (device_top_k - 1).clamp(0, shared_k - 1)
    kth_scores = scores.topk(shared_k).values.gather(-1, columns)
    for row in is_large.nonzero()[0].tolist():
        kth_scores[row] = scores[row].topk(int(top_k[row]), sorted=False).values.amin()
    return kth_scores.masked_fill(device_top_k == 0, -torch.inf)


def _seed_of(noise_name: str) -> int:
    return int.from_bytes(hashlib.blake2b(noise_name.encode(), digest_size=_SEED_BYTES).digest())
