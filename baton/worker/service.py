"""Runs a worker of any role as a member of a cluster, from joining to leaving."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Protocol

from baton.metadata.registry import EntryCodec, Registry
from baton.protocol.workers import Fingerprint, Load, MediaRole, RoleName, WorkerInfo, WorkerKind, WorkerState
from baton.runtime.shutdown import Shutdown, while_running
from baton.worker.sessions import Sessions
from baton.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

PULSE_SECONDS = 1.0


class Member(Protocol):
    id: str
    host: str
    sessions: Sessions

    @property
    def state(self) -> WorkerState: ...

    def load(self) -> Load: ...

    async def run(self, info: WorkerInfo) -> None: ...

    def drain(self) -> None:
        """Takes no new work. The routers move what they can elsewhere, and hang up when they need nothing more."""


def entry_of(
    worker: Member, kind: WorkerKind, role: RoleName | MediaRole, model: str, fingerprint: Fingerprint
) -> WorkerInfo:
    """What the entries of all roles have."""
    place = socket.gethostname(), os.getpid(), worker.sessions.address
    return WorkerInfo(worker.id, role, model, *place, fingerprint, 0, "", kind=kind)


async def serve(
    worker: Member,
    info: WorkerInfo,
    settings: WorkerSettings,
    registry: Registry,
    shutdown: Shutdown,
    tell: Callable[[str, str], object],
    remark: str = "",
) -> None:
    """Serves until asked to shut down, then drains.

    `tell` hears "ready" with the worker's entry, and then "alive" regularly unless the engine has stalled.
    """

    async def keep_pulsing() -> None:
        while True:
            if worker.state != "stalled":
                tell("alive", "")
            await asyncio.sleep(PULSE_SECONDS)

    async def until_asked() -> None:
        log.info("worker %s is ready%s", worker.id, remark)
        tell("ready", EntryCodec.encode(info).decode())
        await shutdown.wait()
        log.info("draining, with %d jobs", _jobs(worker))
        worker.drain()

    async def serve_then_drain() -> None:
        await while_running(until_asked(), registry.keep_listed(info))
        try:
            async with asyncio.timeout(shutdown.seconds):
                while worker.sessions and worker.state != "stalled":
                    await asyncio.sleep(0.02)
        except TimeoutError:
            log.warning("the drain is out of time; the routers will recover the %d jobs left", _jobs(worker))

    with ExitStack() as stack:
        if settings.health_port:
            from baton.worker.health import serve_health  # a laptop's workers need not spend the memory

            stack.enter_context(closing(await serve_health(worker, info, settings.health_port)))
        await while_running(serve_then_drain(), worker.run(info), keep_pulsing())


def _jobs(worker: Member) -> int:
    load = worker.load()
    return load.running + load.waiting
