"""Runs a worker as a member of a cluster, from joining to leaving."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing

from metadata.registry import Entries, Registry
from protocol.shutdown import Shutdown, while_running
from protocol.workers import SIMULATED, WorkerInfo
from worker.settings import WorkerSettings
from worker.worker import Worker

log = logging.getLogger(__name__)

PULSE_SECONDS = 1.0


async def serve(
    worker: Worker,
    model: str,
    revision: str | None,
    settings: WorkerSettings,
    registry: Registry,
    shutdown: Shutdown,
    tell: Callable[[str, str], object],
) -> None:
    """Serves until asked to shut down, then drains.

    `tell` hears "ready" with the worker's entry, and then "alive" regularly unless the engine has stalled.
    """
    engine = worker.engine
    info = WorkerInfo(
        id=worker.id,
        role=worker.role.name,
        model=model,
        host=socket.gethostname(),
        pid=os.getpid(),
        address=worker.sessions.address,
        fingerprint=engine.fingerprint,
        max_model_len=engine.max_model_len,
        kernels=engine.kernels,
        encrypts_kv=settings.encrypt_kv,
        kv_block_bytes=0 if engine.kernels == SIMULATED else engine.cache.block_bytes,
        keeps_records=True,
        origin=f"{engine.fingerprint.weights} {revision or 'main'}" if engine.holder else "",
        has_experts=engine.has_experts,
    )

    async def keep_pulsing() -> None:
        while True:
            if worker.state != "stalled":
                tell("alive", "")
            await asyncio.sleep(PULSE_SECONDS)

    async def until_asked() -> None:
        pool_tokens = engine.scheduler.pool.num_blocks * engine.scheduler.block_size
        log.info("worker %s is ready: %s kernels, KV for %d tokens", worker.id, engine.kernels, pool_tokens)
        tell("ready", Entries.encode(info).decode())
        await shutdown.wait()
        worker.drain()

    async def serve_then_drain() -> None:
        await while_running(until_asked(), registry.keep_listed(info))
        try:
            await asyncio.wait_for(worker.drained(), shutdown.seconds)
        except TimeoutError:
            log.warning("the drain is out of time; the routers will recover the %d jobs left", len(worker.scheduler))

    with ExitStack() as stack:
        if settings.health_port:
            from worker.health import serve_health  # a laptop's workers need not spend the memory

            stack.enter_context(closing(await serve_health(worker, info, settings.health_port)))
        await while_running(serve_then_drain(), worker.run(info), keep_pulsing())
