"""What Prometheus scrapes."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics(Collector):
    """The server's own counts, and at each scrape those that the model's `stats` gives."""

    def __init__(self, stats: Callable[[], Mapping[str, int]]) -> None:
        self._stats = stats
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self.answers = Counter(
            "zoo_http_requests", "By route and status", ["route", "status"], registry=registry
        )
        self.prompt_tokens = Counter("zoo_prompt_tokens", "Tokens in answered prompts", registry=registry)
        self.queue = Gauge("zoo_queue", "Places that are taken in the server's queue", registry=registry)
        self.seconds = Histogram(
            "zoo_request_seconds", "From arrival to the end", ["route"], registry=registry, buckets=_SECONDS
        )
        self.first_token = Histogram(
            "zoo_first_token_seconds", "From arrival, in streams", registry=registry, buckets=_SECONDS
        )

    def collect(self) -> Iterator[Metric]:
        for name, value in self._stats().items():
            kind = GaugeMetricFamily if name in ("running", "waiting") else CounterMetricFamily
            yield kind(f"zoo_{name}", f"The engine's count of {name.replace('_', ' ')}", value)

    def text(self) -> bytes:
        return generate_latest(self._registry)
