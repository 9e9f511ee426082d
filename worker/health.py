"""A worker's health checks and metrics, for whatever restarts it or watches it."""

import asyncio

from prometheus_client import CollectorRegistry

from protocol.probes import Live, serve_probes
from protocol.worker_metrics import worker_metrics
from protocol.workers import WorkerInfo
from worker.service import Member

_PASSING = {"/health": ("ready",), "/live": ("ready", "draining")}


async def serve_health(worker: Member, info: WorkerInfo, port: int) -> asyncio.Server:
    metrics = CollectorRegistry()
    metrics.register(Live(lambda: worker_metrics([(info, worker.load())])))
    return await serve_probes(worker.host, port, lambda: worker.state, _PASSING, metrics)
