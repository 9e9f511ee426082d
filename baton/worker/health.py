"""A worker's health checks and metrics, for whatever restarts it or watches it."""

import asyncio

from prometheus_client import CollectorRegistry

from baton.protocol.worker_metrics import worker_metrics
from baton.protocol.workers import WorkerInfo
from baton.runtime.probes import LiveCollector, serve_probes
from baton.worker.service import Member

_PASSING = {"/health": ("ready",), "/live": ("ready", "updating", "draining")}


def _state_of(worker: Member, info: WorkerInfo) -> str:
    """A new worker is not ready until it has the recorded weights, or an upgrade would stop the old one too soon."""
    status, totals = worker.sessions.status(), worker.load().totals
    if worker.state != "ready" or not (status and status.spec) or (totals and totals.steps):
        return worker.state
    wanted = status.spec.for_any([info]).weights
    lacks_weights = wanted and wanted.is_for(info) and wanted.source.digest != status.fingerprint.weights
    return "updating" if lacks_weights or not status.done else "ready"


async def serve_health(worker: Member, info: WorkerInfo, port: int) -> asyncio.Server:
    metrics = CollectorRegistry()
    metrics.register(LiveCollector(lambda: worker_metrics([(info, worker.load())])))
    return await serve_probes(worker.host, port, lambda: _state_of(worker, info), _PASSING, metrics)
