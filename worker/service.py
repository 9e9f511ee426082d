"""Runs a worker as a member of a cluster, from joining to leaving."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing

from metadata.registry import Registry
from protocol.shutdown import Shutdown, while_running
from protocol.workers import SIMULATED, WorkerInfo
from worker.health import serve_health
from worker.settings import WorkerSettings
from worker.worker import Worker

log = logging.getLogger(__name__)

PULSE_SECONDS = 1.0


async def serve(
    worker: Worker,
    model: str,
    settings: WorkerSettings,
    registry: Registry,
    shutdown: Shutdown,
    pulse: Callable[[], object],
) -> None:
    """Serves until asked to shut down, then drains. `pulse` is called regularly unless the engine has stalled."""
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
    )

    async def keep_pulsing() -> None:
        while True:
            if worker.state != "stalled":
                pulse()
            await asyncio.sleep(PULSE_SECONDS)

    async def until_asked() -> None:
        pool_tokens = engine.scheduler.pool.num_blocks * engine.scheduler.block_size
        log.info("worker %s is ready: %s kernels, KV for %d tokens", worker.id, engine.kernels, pool_tokens)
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
            stack.enter_context(closing(await serve_health(worker.host, settings.health_port, lambda: worker.state)))
        await while_running(serve_then_drain(), worker.run(), keep_pulsing())
