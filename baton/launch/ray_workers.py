"""Workers on a Ray cluster. Ray only places and restarts them; requests and KV use Baton's own sockets.

Each keeper says who its worker is, and this process lists that in the registry. So no etcd is needed.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError

from baton.engine.settings import EngineSettings
from baton.launch.ray_actor import WorkerActor, WorkerCommand
from baton.launch.supervisor import GRACE_SECONDS
from baton.metadata.registry import EntryCodec, Registry
from baton.protocol.workers import RoleName
from baton.runtime.shutdown import Shutdown, while_running
from baton.runtime.startup import StartupError, first_line

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0


def connect(address: str, engine: EngineSettings) -> EngineSettings:
    """Gives the settings with the device decided, by what the cluster has and not this machine."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        if address != "auto":  # Ray would keep trying for many minutes
            place = urlsplit(address if "//" in address else f"//{address}")
            if not (place.hostname and place.port):
                raise ValueError("it is not auto, HOST:PORT or ray://HOST:PORT")
            socket.create_connection((place.hostname, place.port), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise StartupError(f"cannot use Ray at {address} ({first_line(error)}); check --ray") from None
    if engine.gpus:
        raise StartupError("Ray chooses the GPUs; leave out --gpus")
    if engine.device != "auto":
        return engine
    wants_gpu = ray.cluster_resources().get("GPU") and engine.kernels in ("auto", "gpu")
    return replace(engine, device="cuda" if wants_gpu else "cpu")


class RayWorkers:
    def __init__(self, order_for: Callable[[RoleName], WorkerCommand], registry: Registry) -> None:
        self._order_for = order_for
        self._registry = registry

    async def keep(self, role: RoleName, shutdown: Shutdown) -> None:
        order = self._order_for(role)
        gpus = order.engine.tensor_parallel_size if order.engine.device == "cuda" else 0
        # Spread, so that a node that fails does not take a whole pool with it.
        actor: Any = ray.remote(num_cpus=order.cpus, num_gpus=gpus, scheduling_strategy="SPREAD")(WorkerActor).remote(
            order
        )
        keeper = _Remote(actor, self._registry)

        async def complain() -> None:
            await asyncio.sleep(PATIENCE_SECONDS)
            if not (await asyncio.wait([asyncio.ensure_future(actor.__ray_ready__.remote())], timeout=5))[0]:
                log.warning(
                    "Ray has no node with %d CPUs and %d GPUs free for a %s worker; waiting", order.cpus, gpus, role
                )
            await asyncio.Future()

        try:
            await while_running(shutdown.wait(), keeper.follow(), complain())
            if keeper.entry:
                with suppress(TimeoutError, RayError):
                    await asyncio.wait_for(actor.drain.remote(shutdown.seconds), shutdown.seconds + 2 * GRACE_SECONDS)
        except RayError as error:
            if keeper.has_served:  # Ray's own restart would leave the dead worker listed until there was room
                log.warning("Ray has lost a %s worker's actor; asking for another", role)
                return
            cause = error.cause if isinstance(error, RayTaskError) else None
            lines = str(error).strip().splitlines()
            raise StartupError(str(cause or f"Ray could not run a {role} worker: {lines[-1]}")) from None
        finally:
            ray.kill(actor)


class _Remote:
    def __init__(self, actor: Any, registry: Registry) -> None:
        self.entry: str | None = None
        self.has_served = False
        self._actor = actor
        self._registry = registry

    async def follow(self) -> None:
        """Keeps whichever worker the actor has listed."""

        async def change() -> None:
            self.entry = await self._actor.entry.remote(self.entry)
            self.has_served |= bool(self.entry)

        while True:
            info = EntryCodec().decode("a Ray worker", self.entry.encode()) if self.entry else None
            await while_running(change(), *([self._registry.keep_listed(info)] if info else []))
