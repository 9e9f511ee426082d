"""Runs a worker as a member of a cluster."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Callable

from engine.engine import Engine
from metadata.registry import Registry
from protocol.workers import WorkerInfo
from worker.role import Role
from worker.settings import WorkerSettings
from worker.worker import Worker

log = logging.getLogger(__name__)


async def serve(
    model: str,
    engine: Engine,
    make_role: Callable[[Worker], Role],
    settings: WorkerSettings,
    registry: Registry,
    stop: asyncio.Event,
) -> None:
    """Serves until `stop` is set."""
    worker = Worker(secrets.token_hex(6), engine, settings, make_role)
    info = WorkerInfo(
        id=worker.id,
        role=worker.role.name,
        model=settings.served_model_name or model,
        host=socket.gethostname(),
        pid=os.getpid(),
        address=worker.sessions.address,
        fingerprint=engine.fingerprint,
        max_model_len=engine.max_model_len,
        kernels=engine.kernels,
    )
    async with asyncio.TaskGroup() as tasks, registry.registered(info):
        running = tasks.create_task(worker.run())
        pool_tokens = engine.scheduler.pool.num_blocks * engine.scheduler.block_size
        log.info("worker %s is ready: %s kernels, KV for %d tokens", worker.id, engine.kernels, pool_tokens)
        await stop.wait()
        running.cancel()
