"""The router's Prometheus metrics. Their names are public.

Router processes that share a port use the client's multiprocess mode, so whichever is scraped gives the sums.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, multiprocess
from prometheus_client.core import GaugeMetricFamily

from baton.protocol.worker_metrics import worker_metrics
from baton.router.cluster.dispatcher import Dispatcher
from baton.router.cluster.worker_registry import WorkerRegistry
from baton.router.settings import SHARED_FOLDER
from baton.router.telemetry.load import ClusterLoad
from baton.runtime.probes import LiveCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, worker_registry: WorkerRegistry, dispatcher: Dispatcher, custom_labels: tuple[str, ...]) -> None:
        self._worker_registry = worker_registry
        self._dispatcher = dispatcher
        self._published: dict[Counter, int] = {}
        self.registry, self.load_registry = CollectorRegistry(), CollectorRegistry()
        self.registry.register(LiveCollector(self._collect_workers))  # first, since it also updates the other metrics
        for registry in (self.registry, self.load_registry):
            registry.register(LiveCollector(self._collect_load))
        own: CollectorRegistry | None = self.registry
        if folder := os.environ.get(SHARED_FOLDER):
            _remove_dead_gauges(Path(folder))
            multiprocess.MultiProcessCollector(self.registry)
            own = None

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}", description, labels, registry=own)

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(f"baton_{name}_seconds", description, labels, registry=own, buckets=_SECONDS)

        labels = ("model", *custom_labels)
        self.requests = counter("requests", "Inference requests, by how they ended", *labels, "status")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of admitted requests", *labels)
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that came from a prefix cache", *labels)
        self.completion_tokens = counter("completion_tokens", "Generated tokens", *labels)
        self.key_tokens = counter("key_tokens", "Tokens of each kind, by the API key's name", "model", "key", "kind")
        self.queue_time = histogram("queue_time", "From a request's arrival to its admission")
        self.time_to_first_token = histogram("time_to_first_token", "From a request's arrival to its first token")
        self.time_per_token = histogram("time_per_output_token", "A request's mean inter-token latency")
        self.longest_gap = histogram("longest_gap", "A request's longest inter-token latency")
        self.transfer_wait = histogram("kv_transfer_wait", "From the end of a prefill to the arrival of its KV")
        self.duration = histogram("request_duration", "From a request's arrival to its end")
        self._recoveries = counter("recoveries", "Attempts begun after a failure")
        self._moves = counter("moves", "Jobs moved off a draining worker")
        self._preemptions = counter("preemptions", "Jobs that gave their place on a worker to another tenant")
        self._rejected = counter("frames_rejected", "Frames that this router dropped", "reason")
        description = "Jobs and media tasks that wait at this router"
        self._queued = Gauge("baton_queued_jobs", description, registry=own, multiprocess_mode="livesum")

    def publish(self) -> None:
        """Copies the counts that the dispatcher and the sockets keep into their metrics."""
        dispatcher = self._dispatcher
        self._queued.set(dispatcher.num_waiting)
        counts = {
            self._rejected.labels(reason): count for reason, count in self._worker_registry.guard.rejected.items()
        }
        counts[self._recoveries] = dispatcher.recoveries
        counts |= {self._moves: dispatcher.moves, self._preemptions: dispatcher.preemptions}
        for counter, count in counts.items():
            counter.inc(count - self._published.get(counter, 0))
            self._published[counter] = count

    def without_keys(self) -> LiveCollector:
        """Returns a collector of all metrics but those that name API keys."""
        return LiveCollector(
            lambda: (family for family in self.registry.collect() if family.name != "baton_key_tokens")
        )

    def _collect_workers(self) -> Iterator[Metric]:
        self.publish()
        return worker_metrics(
            [(worker.info, worker.load) for worker in self._worker_registry.workers.values() if worker.connected]
        )

    def _collect_load(self) -> Iterator[Metric]:
        load = ClusterLoad.of(self._worker_registry, self._dispatcher)
        yield GaugeMetricFamily("baton_requests_waiting", "Jobs in the cluster that do not stream yet", load.waiting)
        yield GaugeMetricFamily("baton_requests_running", "Jobs that decode workers are stepping", load.running)
        yield GaugeMetricFamily(
            "baton_kv_cache_usage_ratio", "The part of the decode pools that is held", load.kv_usage
        )


def _remove_dead_gauges(folder: Path) -> None:
    """Removes the gauges that killed routers have left behind, such as a queue's length. Their counters stay."""
    for path in folder.glob("gauge_live*.db"):
        if not psutil.pid_exists(int(path.stem.rpartition("_")[2])):
            path.unlink(missing_ok=True)
