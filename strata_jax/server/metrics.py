"""What /metrics reports, for Prometheus."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from strata_jax import Engine, Result

_SUMMED = {  # fields of Result
    "prompt_tokens": "Tokens in prompts, reused ones included.",
    "reused_tokens": "Prompt tokens that a snapshot supplied.",
    "image_tokens": "Prompt tokens that were pictures.",
    "prompt_seconds": "Time from getting a slot to the first token.",
    "decode_seconds": "Time from the first token to the last.",
    "rounds": "Verify windows, counted for each reply that took part.",
    "drafts_offered": "Draft tokens that were checked.",
    "drafts_accepted": "Draft tokens that were right.",
}


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        self._engine = engine
        ours: dict[str, Any] = {"namespace": "strata", "registry": registry}
        self.requests = Counter("requests", "Requests for a reply, by status.", ["status"], **ours)
        self._replies = Counter("replies", "Replies, by why they ended.", ["finish_reason"], **ours)
        self._generated = Counter("generated_tokens", "Tokens in replies.", **ours)
        self._sums = {name: Counter(name, text, **ours) for name, text in _SUMMED.items()}
        self._speed = Gauge("tokens_per_second", "Decoding speed of the last reply.", **ours)
        self._acceptance = Gauge("draft_acceptance", "Share of drafts accepted in the last reply that had any.", **ours)
        ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, result: Result) -> None:
        self._replies.labels(result.finish_reason).inc()
        self._generated.inc(len(result.tokens))
        for name, counter in self._sums.items():
            counter.inc(getattr(result, name))
        if result.tokens_per_second:
            self._speed.set(result.tokens_per_second)
        if result.drafts_offered:
            self._acceptance.set(result.acceptance)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        yield GaugeMetricFamily("strata_queue_length", "Replies that wait for a slot.", stats.waiting)
        yield GaugeMetricFamily("strata_busy_slots", "Slots that are reading or decoding.", stats.running)
        yield GaugeMetricFamily("strata_slots", "All slots.", stats.slots)
        cache = "strata_expert_cache"
        yield CounterMetricFamily(f"{cache}_hits", "Routed experts that were in a slot.", stats.expert_hits)
        yield CounterMetricFamily(f"{cache}_misses", "Routed experts that had to be fetched.", stats.expert_misses)
        yield CounterMetricFamily(f"{cache}_moved_bytes", "Bytes of those fetches.", stats.expert_bytes_moved)
        yield CounterMetricFamily("strata_expert_disk_reads", "Experts read from disk.", stats.expert_disk_reads)
