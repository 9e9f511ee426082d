"""Runs a router's HTTP server."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import nullcontext

import uvicorn

from metadata.registry import Registry
from router.api.app import build_app
from router.settings import RouterSettings
from router.state import Router

KEEP_ALIVE_SECONDS = 75


async def serve(
    settings: RouterSettings,
    listener: socket.socket,
    registry: Registry,
    stop: asyncio.Event,
    ready: Callable[[], None],
) -> None:
    """Serves until `stop` is set and the open requests have finished."""
    router = Router(settings)
    config = uvicorn.Config(
        build_app(router),
        interface="asgi3",
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext  # type: ignore[method-assign,assignment]  # the caller sets `stop`

    async def announce() -> None:
        await router.started.wait()
        ready()

    async with asyncio.TaskGroup() as tasks:
        background = [tasks.create_task(router.run(registry)), tasks.create_task(announce())]
        serving = tasks.create_task(server.serve([listener]))
        await stop.wait()
        server.should_exit = True
        await serving
        for task in background:
            task.cancel()
