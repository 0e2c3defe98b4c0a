"""Draws a token for every row of a step at once, each by its own request's settings."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from zoo.engine.sampling.adjustments import Biases, Penalties
from zoo.engine.sampling.constraints import Constraints
from zoo.engine.sampling.params import SamplingParams
from zoo.engine.sampling.tokens import PendingTokens
from zoo.engine.uploads import UploadCache
from zoo.kernels.interface import Kernels
from zoo.kernels.softmax import Softmax

_FLOAT32 = torch.finfo(torch.float32)
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P = range(4)
_MOST_SHARED_TOP_K = 1024


class Sampler:
    """Keeps a row of settings for each seat, and what its penalties and grammar remember."""

    def __init__(self, kernels: Kernels, device: torch.device, seats: int, vocabulary: int) -> None:
        self.kernels, self.device, self.vocabulary = kernels, device, vocabulary
        self.biases = Biases(device, seats)
        self.penalties = Penalties(device, seats, vocabulary)
        self.constraints = Constraints(device, seats, vocabulary)
        self.skipped = np.zeros(seats, np.int64)  # tokens before each sequence, which count towards its noise
        self._settings = np.zeros((seats, 4))
        self._top_counts = np.zeros(seats, np.int64)
        self._plain = np.ones(seats, bool)  # greedy, with no other option
        self._streams: list[str | None] = [None] * seats
        self._seeded = np.zeros(seats, bool)
        self._first_seeds, self._upload = np.zeros(seats, np.int64), UploadCache(device)
        self._fresh_seeds = np.random.default_rng()

    def admit(
        self,
        seat: int,
        params: SamplingParams,
        stream: str | None,
        history: np.ndarray,
        prompt_length: int = 0,
        stop_ids: Sequence[int] = (),
    ) -> None:
        """`stream` names the seat's random numbers, or is None for fresh ones."""
        top_k = params.top_k if 0 < params.top_k < self.vocabulary else 0
        self._settings[seat] = params.temperature, top_k, params.top_p, params.min_p
        self._top_counts[seat] = params.top_logprobs
        self._plain[seat] = params._replace(top_k=0, top_p=1, min_p=0) == SamplingParams()
        self._streams[seat], self._seeded[seat] = stream, stream is not None
        self._first_seeds[seat] = self._fresh_seeds.integers(2**56) if stream is None else _seed(stream)
        self.biases.admit(seat, params, prompt_length, stop_ids)
        self.penalties.admit(seat, params, history, prompt_length)
        self.constraints.admit(seat, params.grammar, stop_ids, history[prompt_length:])

    def __call__(self, logits: Tensor, seats: np.ndarray, lengths: np.ndarray) -> PendingTokens:
        """Each row's token, and its log-prob after temperature but before any filter, penalty or mask.

        `lengths` are those of the sequences so far, which with the stream decide a row's random numbers.
        """
        if self._plain[seats].all():
            return PendingTokens(*self.kernels.greedy(logits))
        settings, rows = self._settings[seats], self._upload(seats)
        sampled = settings[:, _TEMPERATURE] > 0
        settings[:, _TEMPERATURE] = np.where(
            sampled, settings[:, _TEMPERATURE].clip(_FLOAT32.tiny, _FLOAT32.max), 1
        )
        columns = self._upload(settings.astype(np.float32))[:, :, None]
        scores = self.penalties.apply(self.biases.apply(logits, seats, lengths), seats, rows)
        scores, grammars = self.constraints.apply(scores, seats)
        if sampled.all():
            ids = self._race(scores, settings, columns, self._seeds(seats, lengths))
        else:
            ids = self.kernels.greedy(scores)[0][:, None]
            if sampled.any():
                some = self._upload(np.flatnonzero(sampled))
                seeds = self._seeds(seats[sampled], lengths[sampled])
                ids[some] = self._race(scores[some], settings[sampled], columns[some], seeds)
        ids = ids.clamp(0, self.vocabulary - 1)  # a row that is not finite fails by its log-prob
        self.penalties.note(rows, ids.flatten())
        softmax = self.kernels.softmax(logits, columns[:, _TEMPERATURE, 0])
        logprobs = softmax.logprobs(logits.gather(-1, ids)).flatten()
        drawn = PendingTokens(ids.flatten(), logprobs, self._top(logits, softmax, seats), grammars)
        self.constraints.note(seats, drawn)
        return drawn

    def _top(
        self, logits: Tensor, softmax: Softmax, seats: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Tensor, Tensor] | None:
        counts = self._top_counts[seats]
        if not len(rows := counts.nonzero()[0]):
            return None
        if len(rows) < len(seats):
            asked = self._upload(rows)
            logits, softmax = logits[asked], softmax.of_rows(asked)
        best, ids = logits.topk(int(counts.max()))
        return rows, counts[rows], ids, softmax.logprobs(best)

    def _seeds(self, seats: np.ndarray, lengths: np.ndarray) -> Tensor:
        lengths = lengths + self.skipped[seats]
        if self.device.type != "cpu":  # Philox may be keyed by a count, which the GPU then keeps itself
            return self._upload.counters(self._first_seeds[seats] + lengths)
        seeds = self._fresh_seeds.integers(2**56, size=len(seats))
        rows = np.flatnonzero(self._seeded[seats])
        pairs = zip(seats[rows].tolist(), lengths[rows].tolist(), strict=True)
        seeds[rows] = [_seed(f"{self._streams[seat]}/{length}") for seat, length in pairs]
        return self._upload(seeds)

    def _race(self, scores: Tensor, settings: np.ndarray, columns: Tensor, seeds: Tensor) -> Tensor:
        """The token with the most probability per unit of exponential noise, which is an exact sample.

        Unlike a search of the cumulative sum, it differs between layouts only in a near tie.
        SampledTokens are ranked by `scores`, since a huge temperature makes their probabilities all equal.
        """
        # Shifted first, so that a tiny temperature cannot overflow.
        shifted = (scores - scores.amax(-1, keepdim=True)).div_(columns[:, _TEMPERATURE])
        if settings[:, _TOP_K].any():
            least = _kth_largest(scores, settings[:, _TOP_K].astype(np.int64), columns[:, _TOP_K].long())
            shifted.masked_fill_(scores < least, -torch.inf)
        probabilities = shifted.softmax(-1)
        noise = self.kernels.uniform(seeds, scores.shape[1])
        speeds = probabilities / noise.clamp_(min=2**-25).log_().neg_()
        if settings[:, _MIN_P].any():
            speeds.masked_fill_(probabilities < columns[:, _MIN_P] * probabilities.amax(-1, keepdim=True), -1)
        winners = speeds.argmax(-1, keepdim=True)
        if (settings[:, _TOP_P] == 1).all():
            return winners
        top_p = columns[:, _TOP_P]
        top_p = top_p.clamp(min=1e-30).masked_fill(top_p == 1, torch.inf)
        precision = torch.float64 if self.kernels.exact else None  # a sum's order depends on the batch
        while True:
            # A winner outside the nucleus limits out itself and all below it. This needs no sort.
            likelier = scores > scores.gather(-1, winners)
            outside = (probabilities * likelier).sum(-1, keepdim=True, dtype=precision) >= top_p
            if not outside.any():
                return winners
            winners = speeds.masked_fill_(outside & ~likelier, -1).argmax(-1, keepdim=True)


def _kth_largest(scores: Tensor, top_k: np.ndarray, column: Tensor) -> Tensor:
    """For each row, or minus infinity where `top_k` is 0. `column` is `top_k` on the device."""
    # The rows share one search. A large top_k would make that a sort for them all, so it gets its own.
    is_large = top_k > _MOST_SHARED_TOP_K
    most = int(top_k.max(initial=1, where=~is_large))
    least = scores.topk(most).values.gather(-1, (column - 1).clamp(0, most - 1))
    for row in is_large.nonzero()[0].tolist():
        least[row] = scores[row].topk(int(top_k[row]), sorted=False).values.amin()
    return least.masked_fill(column == 0, -torch.inf)


def _seed(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
