"""Prometheus metrics, and one log line a request. Neither holds any of a prompt's or an answer's text."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from canter.api.logs import plain_text
from canter.decoding.job import Usage
from canter.server.budget import MemoryBudget
from canter.server.failures import logger
from canter.server.library import Library

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_RATES = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000)

logger.addFilter(plain_text)


def tokens_per_second(usage: Usage) -> float:
    """The clock starts at the first token, so that one does not count."""
    return (usage.completion_tokens - 1) / usage.completion_seconds if usage.completion_seconds else 0.0


def summary(usages: Sequence[Usage]) -> str:
    """What a request's line in the log says of its finished samples."""
    if not usages:
        return ""
    return (
        f" prompt={sum(usage.prompt_tokens for usage in usages)}"
        f" cached={sum(usage.cached_tokens for usage in usages)}"
        f" completion={sum(usage.completion_tokens for usage in usages)}"
        f" tokens/s={sum(map(tokens_per_second, usages)) / len(usages):.1f}"
    )


_COUNTERS = {
    "prompt_tokens": "Prompt tokens of finished samples",
    "cached_tokens": "Prompt tokens that came from the prefix cache",
    "completion_tokens": "Generated tokens of finished samples",
    "steps": "Steps that produced those tokens",
    "guesses": "Guesses that lookahead checked",
    "accepted_guesses": "Guesses that became tokens",
}
_HISTOGRAMS = {
    "queue_seconds": ("Time spent waiting for the engine", _SECONDS),
    "time_to_first_token_seconds": ("From arrival to the first token", _SECONDS),
    "tokens_per_second": ("Generation rate of a sample", _RATES),
}
_LOADS = (  # each with its field of `Load`
    (GaugeMetricFamily, "sequences_running", "Sequences in the batch", "running"),
    (GaugeMetricFamily, "sequences_waiting", "Sequences in the queue", "waiting"),
    (GaugeMetricFamily, "cache_held_bytes", "Cache held by running sequences", "bytes_held"),
    (GaugeMetricFamily, "cache_reusable_bytes", "Cache kept only for reuse", "bytes_cached"),
    (GaugeMetricFamily, "cache_budget_bytes", "The cap on cache memory", "bytes_budget"),
    (CounterMetricFamily, "preemptions", "Sequences set aside for lack of memory", "preemptions"),
)


class Metrics:
    """With several models, whatever concerns one has the label `model`."""

    def __init__(self, library: Library, budget: MemoryBudget) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_LoadCollector(library, budget))
        ProcessCollector(registry=self.registry)
        place: dict[str, Any] = {"namespace": "canter", "registry": self.registry}
        self.requests = Counter("requests", "HTTP requests", ("route", "status"), **place)
        self._labels = labels = ["model"] if library.several else []
        self._counters = {name: Counter(name, meaning, labels, **place) for name, meaning in _COUNTERS.items()}
        self._histograms = {
            name: Histogram(name, meaning, labels, buckets=buckets, **place)
            for name, (meaning, buckets) in _HISTOGRAMS.items()
        }

    def of(self, model: str) -> "ModelMetrics":
        if not self._labels:
            return ModelMetrics(self._counters, self._histograms)
        counters = {name: counter.labels(model) for name, counter in self._counters.items()}
        return ModelMetrics(counters, {name: each.labels(model) for name, each in self._histograms.items()})


@dataclass(frozen=True)
class ModelMetrics:
    counters: Mapping[str, Counter]
    histograms: Mapping[str, Histogram]

    def count(self, usage: Usage, prepare_seconds: float) -> None:
        counters, histograms = self.counters, self.histograms
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens", "steps", "guesses"):
            counters[name].inc(getattr(usage, name))
        counters["accepted_guesses"].inc(max(usage.completion_tokens - usage.steps, 0))  # a step yields one unguessed
        histograms["queue_seconds"].observe(usage.queue_seconds)
        histograms["time_to_first_token_seconds"].observe(prepare_seconds + usage.queue_seconds + usage.prompt_seconds)
        if rate := tokens_per_second(usage):
            histograms["tokens_per_second"].observe(rate)


class _LoadCollector(Collector):
    def __init__(self, library: Library, budget: MemoryBudget) -> None:
        self._library = library
        self._budget = budget

    def collect(self) -> Iterator[Metric]:
        loads = {model.name: backend.load() for model, backend in self._library.loaded()}
        several = self._library.several
        for kind, name, meaning, field in _LOADS:
            family = kind(f"canter_{name}", meaning, labels=["model"] if several else [])
            for model, load in loads.items():
                family.add_metric([model] if several else [], getattr(load, field))
            yield family
        yield GaugeMetricFamily("canter_models_loaded", "Models in memory", len(loads))
        yield GaugeMetricFamily("canter_request_held_bytes", "Memory held by requests", self._budget.held)
        yield GaugeMetricFamily("canter_request_budget_bytes", "The cap on requests' memory", self._budget.limit)


class AccessLog:
    """Logs and counts each request. A handler may leave a `status`, `model` and `summary` in "canter.log"."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        entry = scope["canter.log"] = {"status": 500, "summary": ""}
        start = time.perf_counter()

        async def note_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry["status"] = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never the client's text, which has no bound
            self._metrics.requests.labels(route, entry["status"]).inc()
            method, path = scope["method"][:20], quote(scope["path"][:200])
            seconds = time.perf_counter() - start
            model = f" model={entry['model']}" if "model" in entry else ""
            logger.info("%s %s %s %.3fs%s%s", method, path, entry["status"], seconds, model, entry["summary"])
