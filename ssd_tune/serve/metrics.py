"""Prometheus metrics: the engine's own counters, read at each scrape, and what the server sees."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from ssd_runtime.async_engine import AsyncEngine
from ssd_runtime.outputs import Output

_SECONDS = tuple(step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5))
_COUNTERS = {
    "prompt_tokens": "Prompt tokens admitted.",
    "cached_tokens": "Prompt tokens that the prefix cache held.",
    "generated_tokens": "Tokens generated.",
    "steps": "Decode passes of the target.",
    "rounds": "The sum of those passes' batch sizes.",
    "drafted": "Tokens drafted.",
    "accepted": "Drafted tokens that the target kept.",
    "cache_lookups": "Times that the speculation cache was asked.",
    "cache_hits": "Times that the speculation cache had the answer.",
    "preemptions": "Requests set aside for lack of pages.",
    "draft_restarts": "Draft workers replaced.",
}


class _EngineCollector(Collector):
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        status = self._engine.status() if self._engine.loaded else None
        up = status is not None and not status.failure
        yield GaugeMetricFamily("ssd_up", "1 while the engine can decode.", up)
        if status is None:
            return
        engine = self._engine.engine
        config = {
            "digest": engine.digest or "",
            "model": engine.spec.target.name,
            "modes": ",".join(sorted(engine.spec.policy.modes)),
            "placement": str(engine.spec.placement),
        }
        yield InfoMetricFamily("ssd_config", "The config being served.", config)
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"ssd_{name}", meaning, getattr(status, name))
        drifted = status.drift is not None
        gauges: dict[str, tuple[str, float]] = {
            "requests_waiting": ("Requests in the queue.", status.waiting),
            "requests_running": ("Requests in the batch.", status.running),
            "kv_pages": ("Pages in the KV pool.", status.pages),
            "kv_free_pages": ("Pages that no request holds.", status.free_pages),
            "draft_up": ("1 while the draft can speculate.", status.draft == "ready"),
            "drift": ("1 while traffic is outside the tuned range: time to retune.", drifted),
        }
        if status.drafted:
            acceptance_rate = status.accepted / status.drafted
            gauges["acceptance_rate"] = ("Accepted over drafted, since start.", acceptance_rate)
        if status.cache_lookups:
            gauges["hit_rate"] = ("Hits over lookups, since start.", status.cache_hits / status.cache_lookups)
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"ssd_{name}", meaning, value)


class ServerMetrics:
    def __init__(self, engine: AsyncEngine) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineCollector(engine))
        ProcessCollector(registry=self.registry)
        meaning = "API responses; 499 if the client left first."
        self._responses = Counter("ssd_http_responses", meaning, ["status"], registry=self.registry)
        self._first_token = self._timer("time_to_first_token", "From admission to the first token.")
        self._per_token = self._timer("time_per_output_token", "A completion's mean, after its first token.")
        self._latency = self._timer("request_latency", "From admission to the last token.")

    def _timer(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"ssd_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)

    def count_response(self, status: int) -> None:
        self._responses.labels(status).inc()

    def observe(self, output: Output) -> None:
        stats = output.stats
        if stats.time_to_first_token is not None:
            self._first_token.observe(stats.time_to_first_token)
            self._latency.observe(stats.time_to_first_token + stats.decode_seconds)
        if stats.decode_tokens:
            self._per_token.observe(stats.decode_seconds / stats.decode_tokens)
