"""A worker's readiness probe, liveness probe and Prometheus metrics, served on its `--health-port`."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from prometheus_client import CollectorRegistry

from baton.protocol.model_spec import ModelStatus
from baton.protocol.worker_metrics import worker_metrics
from baton.protocol.workers import Load, WorkerInfo
from baton.runtime.probes import LiveCollector, serve_probes

_HEALTHY_STATES = {"/health": ("ready",), "/live": ("ready", "updating", "draining")}


def _probe_state(info: WorkerInfo, load: Load, status: ModelStatus | None) -> str:
    """A new worker is "updating" until it has the weights that the model spec records.

    If it were ready sooner, a rolling upgrade would stop the old worker before the new one could serve.
    """
    has_stepped = load.totals and load.totals.steps
    if load.state != "ready" or has_stepped or not (status and status.spec):
        return load.state
    wanted = status.spec.for_any([info]).weights
    lacks_weights = wanted and wanted.is_for(info) and wanted.source.digest != status.fingerprint.weights
    return "updating" if lacks_weights or not status.done else "ready"


def serve_health(
    host: str, port: int, info: WorkerInfo, load: Callable[[], Load], status: Callable[[], ModelStatus | None]
) -> AbstractAsyncContextManager[None]:
    metrics = CollectorRegistry()
    metrics.register(LiveCollector(lambda: worker_metrics([(info, load())])))
    return serve_probes(host, port, lambda: _probe_state(info, load(), status()), _HEALTHY_STATES, metrics)
