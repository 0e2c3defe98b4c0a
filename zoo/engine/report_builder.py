"""Collects what a scheduler has done since its last report."""

from collections import Counter

import numpy as np

from zoo.engine.request import Report

# The first entry of `sampled`, which gives a report without tokens its dtypes.
_NO_TOKENS = (np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))


class ReportBuilder:
    """The dicts become the fields of a `Report` that have the same names."""

    def __init__(self) -> None:
        self._clear()

    def take_report(self, running: int) -> Report:
        """Return all that was collected, and start afresh."""
        request_ids, token_ids, logprobs = map(np.concatenate, zip(*self.sampled, strict=True))
        report = Report(
            request_ids=request_ids,
            token_ids=token_ids,
            logprobs=logprobs,
            finished=self.finished,
            errors=self.errors,
            top_logprobs=self.top,
            prefilled=self.prefilled,
            counts=dict(self.counts),
            running=running,
        )
        self._clear()
        return report

    def _clear(self) -> None:
        # For each step, the request ids, token ids and log-probs of its rows.
        self.sampled: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = [_NO_TOKENS]
        self.finished: dict[int, str] = {}
        self.errors: dict[int, str] = {}
        self.top: dict[int, list[dict[int, float]]] = {}
        self.prefilled: dict[int, int] = {}
        self.counts: Counter[str] = Counter()
