"""The router's Prometheus metrics. Their names are public."""

from collections.abc import Iterator
from typing import Any

from msgspec import structs
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from protocol.workers import Load, Totals
from router.cluster.dispatcher import Dispatcher
from router.cluster.fleet import Fleet

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_WORKER_GAUGES = {
    "running": "Jobs that are being stepped",
    "waiting": "Jobs that wait for blocks or for a transfer",
    "kv_blocks_total": "Blocks in the KV pool",
    "kv_blocks_held": "Blocks that a job or a transfer owns",
}
_WORKER_COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens whose KV was computed here",
    "tokens_generated": "Tokens sampled here",
    "draft_tokens": "Tokens that were guessed ahead and computed",
    "draft_tokens_accepted": "Guessed tokens that were right",
    "preemptions": "Jobs that gave up their blocks to older ones",
    "kv_bytes_sent": "Bytes of KV sent to other workers",
    "kv_bytes_received": "Bytes of KV taken from other workers",
    "nccl_bytes_sent": "Bytes of KV sent through a group, and not over ZeroMQ",
    "nccl_fallbacks": "Times that no group could be formed with a receiver",
    "disconnects": "Connections to the worker that ended, for whatever reason",
}


class Metrics(Collector):
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self.registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"baton_{name}_seconds", meaning, ["model"], registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Inference requests, by how they ended", "model", "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of admitted requests", "model")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that nobody computed again", "model")
        self.completion_tokens = counter("completion_tokens", "Tokens of answers", "model")
        self.time_to_first_token = histogram("time_to_first_token", "From a request's arrival to its first token")
        self.duration = histogram("request_duration", "From a request's arrival to its end")

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("baton_queued_jobs", "Jobs that wait at this router", len(self._dispatcher))
        yield CounterMetricFamily("baton_recoveries", "Attempts begun after a failure", self._dispatcher.recoveries)
        yield CounterMetricFamily("baton_moves", "Jobs moved off a draining worker", self._dispatcher.moves)
        rejected = CounterMetricFamily("baton_frames_rejected", "Frames that this router dropped", labels=["reason"])
        for reason, count in self._fleet.guard.rejected.items():
            rejected.add_metric([reason], count)
        yield rejected
        labels = ["model", "role", "worker"]
        workers = [
            ([link.info.model, link.info.role, link.info.id], worker_figures(link.load))
            for link in self._fleet.links.values()
            if link.connected
        ]
        for kind, table in ((GaugeMetricFamily, _WORKER_GAUGES), (CounterMetricFamily, _WORKER_COUNTERS)):
            for field, meaning in table.items():
                family = kind(f"baton_worker_{field.replace('blocks_total', 'blocks')}", meaning, labels=labels)
                for values, figures in workers:
                    family.add_metric(values, figures[field])
                yield family
        meaning = "Frames that the worker dropped"
        rejected = CounterMetricFamily("baton_worker_frames_rejected", meaning, labels=[*labels, "reason"])
        for values, figures in workers:
            for reason, count in figures["frames_rejected"].items():
                rejected.add_metric([*values, reason], count)
        yield rejected


def worker_figures(load: Load) -> dict[str, Any]:
    return {field: getattr(load, field) for field in _WORKER_GAUGES} | structs.asdict(load.totals or Totals())
