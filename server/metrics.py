"""Figures for Prometheus. No label's value comes from a client, so the set of series is bounded."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from lanewise.core.client.engine_client import EngineClient
from lanewise.core.messages.stats import Totals
from lanewise.server.admission import Admission

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_TOTALS = {
    "rounds": "Passes over the weights",
    "rows": "Rows in all rounds",
    "prompt_tokens": "Prompt tokens of the streams that were admitted",
    "cached_tokens": "Prompt tokens that came from the prefix cache",
    "reply_tokens": "Tokens generated",
    "drafted": "Drafts that ran",
    "accepted": "Drafts that were right",
    "streams_started": "Requests that were given a stream",
    "waiting_seconds": "Time that requests waited for a stream, at first or while paused",
    "pauses": "Times that a stream gave up its pages to older ones",
    "evictions": "Prefixes that were dropped or cut short for lack of room",
}


class _TotalsCollector(Collector):
    def __init__(self, totals: Totals) -> None:
        self._totals = asdict(totals)

    def collect(self) -> Iterator[Metric]:
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"lanewise_{name}", meaning, self._totals[name])


class Metrics(Collector):
    def __init__(self, engine: EngineClient, admission: Admission) -> None:
        self._engine, self._admission = engine, admission
        self._registry = registry = CollectorRegistry()
        self.requests = Counter("lanewise_requests", "Requests that ended", ["route", "status"], registry=registry)
        self.first_token = Histogram(
            "lanewise_first_token_seconds",
            "From a request's last byte to the first part of its reply",
            buckets=_SECONDS,
            registry=registry,
        )
        registry.register(self)

    def response(self, totals: Totals) -> Response:
        """`totals` are as the caller may see them."""
        text = generate_latest(self._registry) + generate_latest(_TotalsCollector(totals))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        stats, summary = self._engine.stats, self._engine.summary
        for name, meaning, value in (
            ("engine_up", "1 while requests can be served", not self._engine.outage),
            ("replicas_up", "Round loops that are serving", 0 if self._engine.outage else stats.loops),
            ("streams", "Streams in flight", len(stats.lanes)),
            ("streams_limit", "The most streams in flight", summary.parallel),
            ("waiting_requests", "Requests that wait for a stream", stats.waiting),
            ("open_requests", "Requests that hold a stream or a place in the queue", self._admission.taken),
            ("open_requests_limit", "The most open requests", self._admission.places),
            ("cache_tokens", "Tokens in streams and kept prefixes", stats.cache.tokens),
            ("cache_tokens_limit", "Tokens that the cache can hold", summary.cache_tokens),
            ("cache_prefixes", "Prefixes kept", stats.cache.prefixes),
            ("cache_disk_bytes", "Size of the prefixes on disk", stats.cache.disk_bytes),
            ("cache_host_bytes", "Size of the pages that have moved to host memory", stats.cache.host_bytes),
        ):
            yield GaugeMetricFamily(f"lanewise_{name}", meaning, value)
