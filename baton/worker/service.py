"""Runs a worker of any role as a member of a cluster: it registers, serves, and drains when it is shut down."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Protocol

from baton.metadata.registry import EntryCodec, Registry
from baton.protocol.workers import Fingerprint, Load, MediaRole, RoleName, WorkerInfo, WorkerKind, WorkerState
from baton.runtime.shutdown import Shutdown, while_running
from baton.worker.sessions import Sessions
from baton.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0


class Member(Protocol):
    """What `serve` needs of a worker, whether it runs a language model or a media model."""

    id: str
    host: str
    sessions: Sessions

    @property
    def state(self) -> WorkerState: ...

    def load(self) -> Load: ...

    async def run(self, info: WorkerInfo) -> None: ...

    def drain(self) -> None:
        """Stops taking new work. Routers migrate what they can, and disconnect once they need nothing more."""


def entry_of(
    worker: Member, kind: WorkerKind, role: RoleName | MediaRole, model: str, fingerprint: Fingerprint
) -> WorkerInfo:
    """Builds the part of a registry entry that workers of all roles have in common."""
    return WorkerInfo(
        id=worker.id,
        role=role,
        model=model,
        host=socket.gethostname(),
        pid=os.getpid(),
        address=worker.sessions.address,
        fingerprint=fingerprint,
        max_model_len=0,
        kernels="",
        kind=kind,
    )


async def serve(
    worker: Member,
    info: WorkerInfo,
    settings: WorkerSettings,
    registry: Registry,
    shutdown: Shutdown,
    notify: Callable[[str, str], object],
    details: str = "",
) -> None:
    """Serves until a shutdown is requested, and then drains.

    `notify` is called with "ready" and the worker's registry entry, and then regularly with "alive" unless the engine
    has stalled. `details` is added to the log line that says that the worker is ready.
    """

    async def send_heartbeats() -> None:
        while True:
            if worker.state != "stalled":
                notify("alive", "")
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def wait_for_shutdown() -> None:
        log.info("worker %s is ready%s", worker.id, details)
        notify("ready", EntryCodec.encode(info).decode())
        await shutdown.wait()
        log.info("draining, with %d jobs", _num_jobs(worker))
        worker.drain()

    async def serve_then_drain() -> None:
        await while_running(wait_for_shutdown(), registry.keep_listed(info))
        try:
            async with asyncio.timeout(shutdown.seconds):
                while worker.sessions and worker.state != "stalled":
                    await asyncio.sleep(0.02)
        except TimeoutError:
            log.warning("the drain is out of time; the routers will recover the %d jobs left", _num_jobs(worker))

    async with AsyncExitStack() as stack:
        if settings.health_port:
            from baton.worker.health import serve_health  # without the port, the worker needs no Prometheus client

            health = serve_health(worker.host, settings.health_port, info, worker.load, worker.sessions.status)
            await stack.enter_async_context(health)
        await while_running(serve_then_drain(), worker.run(info), send_heartbeats())


def _num_jobs(worker: Member) -> int:
    load = worker.load()
    return load.running + load.waiting
