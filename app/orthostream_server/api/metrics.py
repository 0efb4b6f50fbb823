"""Prometheus metrics: this process's requests and memory, and every stream's progress."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily

from orthostream_server.store.base import Head
from orthostream_server.streams.replicas import Replicas
from orthostream_server.streams.summary import Summary

_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_STREAM_GAUGES = {
    "observations": "Observations in the estimate",
    "pending": "Observations stored and not yet in the estimate",
    "worker_lag_seconds": "How long a due refit has waited",
    "log_bytes": "The log that the store holds",
    "healthy": "0 if the result is unreliable, or the stream is broken, stalled or out of reach",
}


class Metrics:
    def __init__(self, replicas: Replicas) -> None:
        self._now = replicas.store.now
        self._registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "orthostream", "registry": self._registry}
        self.events = Counter("events", "Events accepted, without repeated requests", **ours)
        self._requests = Histogram(
            "request_seconds", "Requests", ["route", "status"], buckets=_BUCKETS, **ours
        )
        self._observers: dict[tuple[str, int], Histogram] = {}
        self._store_up = Gauge("store_up", "Whether all of the store takes writes", **ours)
        Gauge("cached_streams", "Streams in memory", **ours).set_function(lambda: len(replicas))
        Gauge("cache_bytes", "Their size", **ours).set_function(lambda: replicas.nbytes)
        ProcessCollector(registry=self._registry)
        self._streams: list[tuple[Head, Summary]] = []
        self._registry.register(self)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        observer = self._observers.get((route, status))
        if observer is None:
            observer = self._observers[route, status] = self._requests.labels(route, status)
        observer.observe(seconds)

    def render(self, streams: list[tuple[Head, Summary]], store_up: bool) -> bytes:
        self._store_up.set(store_up)
        self._streams = streams
        return generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauges = [
            GaugeMetricFamily(f"orthostream_stream_{name}", meaning, labels=["stream"])
            for name, meaning in _STREAM_GAUGES.items()
        ]
        for head, summary in self._streams:
            lag, log = summary.activity.worker_lag(self._now()), head.end.position - head.trimmed
            values = (summary.n, summary.pending, lag, log, summary.status in ("ready", "warming_up"))
            for gauge, value in zip(gauges, values, strict=True):
                if value is not None:
                    gauge.add_metric([head.ref.name], value)
        yield from gauges
