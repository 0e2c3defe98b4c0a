"""`model.trace`: each rank's work and waits, as idle shares and as a file that Perfetto opens."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from loaders.files.atomic_write import whole_file
from parallel.mesh import Layout
from zoo.client.client import Client
from zoo.core.load_options import Name
from zoo.core.timeline import Span
from zoo.rank.tracing import RankTrace, start_trace, stop_trace

_VERSION = 1
_MICROSECONDS = 1e6


class Trace:
    """What the ranks did from the start of the first work in a `model.trace` block to the end of the last."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._spans_by_rank: list[list[Span]] | None = None
        self._is_complete = True

    @property
    def seconds(self) -> float:
        return max((span.stop for spans in self._spans() for span in spans), default=0.0)

    @property
    def idle_shares(self) -> list[float]:
        """For each rank, the share of that time in which it did no work."""
        seconds = self.seconds
        shares = []
        for spans in self._spans():
            busy_seconds = sum(span.stop - span.start for span in spans if span.is_work)
            shares.append(1 - busy_seconds / seconds if seconds else 0.0)
        return shares

    @property
    def idle_share(self) -> float:
        """The mean over the ranks."""
        shares = self.idle_shares
        return sum(shares) / len(shares)

    def __str__(self) -> str:
        if self._spans_by_rank is None:
            return "a trace that has not ended"
        by_rank = ", ".join(f"{share:.0%}" for share in self.idle_shares)
        extent = "" if self._is_complete else "the first "
        return f"{self.idle_share:.0%} idle in {extent}{self.seconds:.3g} s (by rank: {by_rank})"

    def _spans(self) -> list[list[Span]]:
        if self._spans_by_rank is None:
            raise RuntimeError(
                "a trace has no figures until its `with` block ends, with the model still open"
            )
        return self._spans_by_rank

    def _fill(self, ranks: Sequence[RankTrace]) -> None:
        """Keep the spans between the first and the last work, with times that count from the first."""
        starts = []
        stops = []
        for rank in ranks:
            starts += [span.start - rank.clock_offset for span in rank.spans if span.is_work]
            stops += [span.stop - rank.clock_offset for span in rank.spans if span.is_work]
        begin = min(starts, default=0.0)
        end = max(stops, default=0.0)
        # A rank whose timeline was full would look idle from then on.
        for rank in ranks:
            if not rank.is_complete:
                self._is_complete = False
                end = min(end, rank.spans[-1].stop - rank.clock_offset)

        self._spans_by_rank = []
        for rank in ranks:
            spans = []
            for span in rank.spans:
                start = max(span.start - rank.clock_offset, begin)
                stop = min(span.stop - rank.clock_offset, end)
                if start < stop:
                    spans.append(span._replace(start=start - begin, stop=stop - begin))
            self._spans_by_rank.append(spans)

    def _as_trace_events(self) -> dict[str, Any]:
        """The Trace Event Format, with a process for each rank."""
        events: list[dict[str, Any]] = []
        for rank, spans in enumerate(self._spans()):
            # Perfetto keeps the id 0 for the kernel's idle task.
            track = {"pid": rank + 1, "tid": rank + 1}
            title = f"rank {rank}, stage {self._layout.coordinates(rank).pp}"
            events.append({"ph": "M", "name": "process_name", **track, "args": {"name": title}})
            for span in spans:
                # Whole microseconds, so that rounding in a viewer cannot make two spans overlap.
                start = round(span.start * _MICROSECONDS)
                stop = round(span.stop * _MICROSECONDS)
                category = "work" if span.is_work else "wait"
                timing = {"ph": "X", "ts": start, "dur": stop - start}
                events.append({"name": span.name, "cat": category, **timing, **track, "args": span.details})
        summary = {"version": _VERSION, "idle_shares": self.idle_shares, "is_complete": self._is_complete}
        return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": summary}


@contextmanager
def tracing(client: Client, layout: Layout, path: Name | None) -> Iterator[Trace]:
    trace = Trace(layout)
    with ExitStack() as files:
        # The file is opened first, so that a path which cannot be written is refused before the work.
        file = None
        if path is not None:
            target = _checked_path(path)
            if client.is_first_caller:
                target.parent.mkdir(parents=True, exist_ok=True)
                file = files.enter_context(whole_file(target))
        client.call(start_trace)
        try:
            yield trace
        finally:
            if not (client.is_closed or client.ranks.ended):
                trace._fill(client.call(stop_trace))
        if file is not None:
            file.write(json.dumps(trace._as_trace_events()).encode())


def _checked_path(path: Name) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"a trace needs the path of a file, not {path!r}")
    return Path(path).expanduser()
