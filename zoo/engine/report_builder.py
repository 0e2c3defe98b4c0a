"""What a scheduler has done since its last report."""

from collections import Counter

import numpy as np

from zoo.engine.request import Report

_NO_TOKENS = (np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))


class ReportBuilder:
    def __init__(self) -> None:
        self.drawn: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # requests, ids and log-probs
        self.finished: dict[int, str] = {}
        self.errors: dict[int, str] = {}
        self.top: dict[int, list[dict[int, float]]] = {}
        self.prefilled: dict[int, int] = {}
        self.counts: Counter[str] = Counter()

    def report(self, running: int) -> Report:
        requests, ids, logprobs = map(np.concatenate, zip(_NO_TOKENS, *self.drawn, strict=True))
        rest = (self.finished, self.errors, self.top, self.prefilled, dict(self.counts))
        return Report(requests, ids, logprobs, *rest, running)
