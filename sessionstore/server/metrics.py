"""Prometheus metrics. They hold no user's text or name."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sessionstore import Store
from sessionstore.runtime.misses import NEVER_RAN
from sessionstore.runtime.registry import Registry
from sessionstore.runtime.requests import Reply

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_WAITING = (
    "sessions_to_send",
    "deletes_to_send",
    "bytes_to_send",
    "sessions_to_receive",
    "objects_to_remove",
)


class Metrics:
    def __init__(self, store: Store | None, models: Registry) -> None:
        self.registry = registry = prometheus.CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, labels, "sessionstore", registry=registry)

        self.requests = counter("requests", "Requests for a reply, by how they ended.", "outcome")
        self._replies = counter("model_replies", "Replies, by their model.", "model")
        self._lookups = counter(
            "lookups", "Prompts by where their prefix came from; none is a miss.", "source"
        )
        self._prompt_tokens = counter("prompt_tokens", "Tokens in prompts.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens that needed no computing.")
        self._completion_tokens = counter("completion_tokens", "Tokens in replies.")
        self._drafted_tokens = counter("drafted_tokens", "Guesses at replies' tokens that entered the model.")
        self._accepted_tokens = counter("accepted_tokens", "Drafted tokens that were right.")
        self._save_failures = counter("incomplete_saves", "Replies whose state was not all saved.")
        self._first_token = prometheus.Histogram(
            "sessionstore_first_token_seconds",
            "From a request to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.queue = prometheus.Gauge(
            "sessionstore_queue", "Requests that are waiting or running.", registry=registry
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(_ModelCollector(models))
        if store:
            registry.register(_StoreCollector(store))

    def record(self, reply: Reply, model: str) -> None:
        result = reply.result
        self._replies.labels(model).inc()
        self.requests.labels(result.finish_reason).inc()
        if result.reuse is NEVER_RAN:
            return
        self._lookups.labels(result.reuse.source).inc()
        self._prompt_tokens.inc(result.prompt_tokens)
        self._cached_tokens.inc(result.cached_tokens)
        self._completion_tokens.inc(reply.completion_tokens)
        self._drafted_tokens.inc(result.drafted_tokens)
        self._accepted_tokens.inc(result.accepted_tokens)
        self._save_failures.inc(bool(result.warning))
        if result.first_token_seconds is not None:
            self._first_token.observe(result.first_token_seconds)


class _ModelCollector(Collector):
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        loaded = GaugeMetricFamily("sessionstore_model_loaded", "Whether it is in memory.", labels=["model"])
        loads = CounterMetricFamily("sessionstore_model_loads", "How often it was loaded.", labels=["model"])
        for model in self._registry.models:
            loaded.add_metric([model.name], model.backend is not None)
            loads.add_metric([model.name], model.loads)
        yield from (loaded, loads)


class _StoreCollector(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        stats = self._store.stats()
        yield GaugeMetricFamily("sessionstore_store_bytes", "Size of all state.", stats.bytes)
        yield GaugeMetricFamily("sessionstore_store_sessions", "Named sessions.", stats.sessions)
        if stats.limits.max_bytes is not None:
            yield GaugeMetricFamily(
                "sessionstore_store_limit_bytes", "The limit of that size.", stats.limits.max_bytes
            )
        yield CounterMetricFamily(
            "sessionstore_evictions", "Evicted segments.", sum(stats.evictions.values())
        )
        if status := self._store.remote.status():
            waiting = GaugeMetricFamily(
                "sessionstore_remote_waiting", "What has not been exchanged yet.", labels=["what"]
            )
            for what in _WAITING:
                waiting.add_metric([what], getattr(status, what))
            yield waiting
            yield GaugeMetricFamily(
                "sessionstore_remote_up", "Whether the last sync went through.", not status.last_error
            )
            yield GaugeMetricFamily(
                "sessionstore_remote_bytes", "Size of the remote's state.", status.state_bytes
            )
