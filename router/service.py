"""Runs a router's HTTP server, and lets its streams finish at the end."""

import asyncio
import gc
import logging
import socket
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from baton.router.apis.openai.batches.lines import answer_line
from baton.router.apis.openai.responses.background import ResumedResponseJob
from baton.router.app import build_app
from baton.router.errors import shutting_down
from baton.router.http.connection import HttpConnection
from baton.router.http.state import AppState
from baton.router.http.tls import server_context
from baton.router.jobs.batches import Batches
from baton.router.jobs.runner import JobRunner
from baton.router.jobs.video import VideoJobs
from baton.router.settings import HttpSettings
from baton.runtime.shutdown import Shutdown, while_running

log = logging.getLogger(__name__)

FLUSH_SECONDS = 1.0
"""After the drain timeout, the errors that end the remaining streams have this long to reach their clients."""


def _server(app_state: AppState, app: ASGIApp, http: HttpSettings) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=partial(HttpConnection, app_state.settings.client_timeout),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=http.timeout_keep_alive,
    )
    config.load()
    config.ssl = server_context(http)
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext  # type: ignore[method-assign,assignment]  # Baton handles signals
    return server


async def serve(
    app_state: AppState,
    http: HttpSettings,
    listener: socket.socket,
    shutdown: Shutdown,
    report: Callable[[str], None],
) -> None:
    """`report` is called with "listening", and then with "ready" once requests can be served."""
    core, store, stores = app_state.core, app_state.store, app_state.stores
    background = JobRunner("background responses", store, partial(ResumedResponseJob.of, app_state)) if store else None
    videos = VideoJobs(core, app_state.files, stores.videos if stores else None)
    batches = Batches(stores.batches, core.worker_registry, partial(answer_line, app_state)) if stores else None
    runners = [runner for runner in (background, videos.runner, batches.runner if batches else None) if runner]
    server = _server(app_state, build_app(app_state, background, videos, batches, http.allowed_origins), http)
    gc.freeze()  # or every full collection would stall the streams while it walks over all that was imported
    sys.setswitchinterval(0.001)  # after each system call, the event loop may have to wait this long for a thread
    report("listening")

    async def report_ready() -> None:
        await app_state.started.wait()
        report("ready")
        await asyncio.Future()

    async def drain() -> None:
        await shutdown.wait()
        if core.num_awaited:
            log.info("finishing %d requests, for at most %g s", core.num_awaited, shutdown.seconds)
        server.should_exit = app_state.is_draining = True
        for runner in runners:
            runner.drain()
        await asyncio.sleep(shutdown.seconds)
        core.fail_awaited(shutting_down())
        await asyncio.sleep(FLUSH_SECONDS)

    async def serve_until_drained() -> None:
        await server.serve([listener])
        for runner in runners:
            await runner.finish()

    running = [runner.run(app_state.started) for runner in runners]
    await while_running(serve_until_drained(), drain(), report_ready(), app_state.run(), videos.purge_files(), *running)
