"""Prometheus metrics, and one log line a request. Neither holds any of a prompt's or an answer's text."""

import time
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from canter.api.logs import plain_text
from canter.api.protocol import Backend
from canter.decoding.job import Usage
from canter.server.budget import MemoryBudget
from canter.server.failures import logger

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


class Metrics:
    def __init__(self, backend: Backend, budget: MemoryBudget) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_LoadCollector(backend, budget))
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "HTTP requests", ("route", "status"))
        self._prompt = self._counter("prompt_tokens", "Prompt tokens of finished samples")
        self._cached = self._counter("cached_tokens", "Prompt tokens that came from the prefix cache")
        self._completion = self._counter("completion_tokens", "Generated tokens of finished samples")
        self._steps = self._counter("steps", "Steps that produced those tokens")
        self._guesses = self._counter("guesses", "Guesses that lookahead checked")
        self._accepted = self._counter("accepted_guesses", "Guesses that became tokens")
        self._queued = self._histogram("queue_seconds", "Time spent waiting for the engine", _SECONDS)
        self._first = self._histogram("time_to_first_token_seconds", "From arrival to the first token", _SECONDS)
        self._rate = self._histogram("tokens_per_second", "Generation rate of a sample", _RATES)

    def count(self, usage: Usage, prepare_seconds: float) -> None:
        self._prompt.inc(usage.prompt_tokens)
        self._cached.inc(usage.cached_tokens)
        self._completion.inc(usage.completion_tokens)
        self._steps.inc(usage.steps)
        self._guesses.inc(usage.guesses)
        self._accepted.inc(max(usage.completion_tokens - usage.steps, 0))  # a step yields one token unguessed
        self._queued.observe(usage.queue_seconds)
        self._first.observe(prepare_seconds + usage.queue_seconds + usage.prompt_seconds)
        if rate := tokens_per_second(usage):
            self._rate.observe(rate)

    def _counter(self, name: str, meaning: str, labels: Sequence[str] = ()) -> Counter:
        return Counter(name, meaning, labels, namespace="canter", registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(name, meaning, buckets=buckets, namespace="canter", registry=self.registry)


class _LoadCollector(Collector):
    def __init__(self, backend: Backend, budget: MemoryBudget) -> None:
        self._backend = backend
        self._budget = budget

    def collect(self) -> Iterator[Metric]:
        load = self._backend.load()
        yield GaugeMetricFamily("canter_sequences_running", "Sequences in the batch", load.running)
        yield GaugeMetricFamily("canter_sequences_waiting", "Sequences in the queue", load.waiting)
        yield GaugeMetricFamily("canter_cache_held_bytes", "Cache held by running sequences", load.bytes_held)
        yield GaugeMetricFamily("canter_cache_reusable_bytes", "Cache kept only for reuse", load.bytes_cached)
        yield GaugeMetricFamily("canter_cache_budget_bytes", "The cap on cache memory", load.bytes_budget)
        yield CounterMetricFamily("canter_preemptions", "Sequences set aside for lack of memory", load.preemptions)
        yield GaugeMetricFamily("canter_request_held_bytes", "Memory held by requests", self._budget.held)
        yield GaugeMetricFamily("canter_request_budget_bytes", "The cap on requests' memory", self._budget.limit)


class AccessLog:
    """Logs and counts each request. A handler may leave a `status` and a `summary` in the scope's "canter.log"."""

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
            logger.info("%s %s %s %.3fs%s", method, path, entry["status"], seconds, entry["summary"])
