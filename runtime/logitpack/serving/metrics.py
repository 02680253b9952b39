"""What /metrics tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from logitpack.serving.service import Service

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_STATS = {
    "forwards": "Packs and decoding steps.",
    "tokens_requested": "Tokens that one forward per prompt would have been fed.",
    "tokens_computed": "Tokens fed, with shared beginnings counted once.",
    "tokens_cached": "Tokens taken from the prefix cache.",
    "tokens_padded": "Slots of packs that held padding.",
    "compilations": "Graphs compiled.",
}


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service, self._registry = service, CollectorRegistry()
        self._requests = Counter(
            "logitpack_requests", "Requests ended.", ["route", "status"], registry=self._registry
        )
        self._seconds = Histogram(
            "logitpack_request_seconds",
            "Time from a request's headers to its reply.",
            ["route"],
            buckets=_SECONDS,
            registry=self._registry,
        )
        self._registry.register(self)

    def record(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        service, stats = self._service, self._service.model.stats
        yield GaugeMetricFamily("logitpack_queued_prompts", "Unanswered prompts.", service.queued)
        status = service.model.status
        yield GaugeMetricFamily(
            "logitpack_waiting_tasks", "Unfinished sequences in the engine.", status.unfinished
        )
        yield CounterMetricFamily("logitpack_calls", "Submissions to the engine.", status.calls)
        for name, meaning in _STATS.items():
            yield CounterMetricFamily(f"logitpack_{name}", meaning, getattr(stats, name))
