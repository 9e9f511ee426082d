"""Runs a router's HTTP server, and lets its streams finish at the end."""

import asyncio
import gc
import logging
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import uvicorn

from baton.router.apis.openai.responses.background import BackgroundResponses
from baton.router.app import build_app
from baton.router.errors import shutting_down
from baton.router.http.connection import HttpConnection
from baton.router.http.state import AppState
from baton.router.jobs.video import VideoJobs
from baton.router.settings import HttpSettings
from baton.router.store.interface import Store
from baton.runtime.shutdown import Shutdown, while_running
from baton.runtime.startup import StartupError, first_line

log = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 1.0


def _server(
    router: AppState, background: BackgroundResponses | None, videos: VideoJobs, http: HttpSettings
) -> uvicorn.Server:
    config = uvicorn.Config(
        build_app(router, background, videos, http.allowed_origins),
        interface="asgi3",
        http=partial(HttpConnection, router.settings.client_timeout),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=http.timeout_keep_alive,
        ssl_certfile=http.ssl_certfile,
        ssl_keyfile=http.ssl_keyfile,
        ssl_keyfile_password=" ",  # an encrypted key then fails, instead of asking a terminal that is not there
        ssl_ca_certs=http.ssl_ca_certs,
        ssl_cert_reqs=ssl.CERT_REQUIRED if http.ssl_ca_certs else ssl.CERT_NONE,
    )
    try:
        config.load()
    except OSError as error:
        raise StartupError(
            f"cannot use the --ssl-* files ({first_line(error)}); give readable, unencrypted PEM"
        ) from None
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext  # type: ignore[method-assign,assignment]  # `Shutdown` stands for them
    return server


async def serve(
    router: AppState,
    video_store: Store | None,
    http: HttpSettings,
    listener: socket.socket,
    shutdown: Shutdown,
    tell: Callable[[str], None],
) -> None:
    """`tell` hears "listening", and "ready" once requests can be served."""
    background = BackgroundResponses(router, router.store) if router.store else None
    videos = VideoJobs(router, video_store)
    server = _server(router, background, videos, http)
    gc.freeze()  # or every full collection would stall the streams while it walks over all that was imported
    sys.setswitchinterval(0.001)  # after each system call, the event loop may have to wait this long for a thread
    tell("listening")

    async def announce() -> None:
        await router.started.wait()
        tell("ready")
        await asyncio.Future()

    async def drain() -> None:
        await shutdown.wait()
        if router.answers:
            log.info("finishing %d requests, for at most %g s", len(router.answers), shutdown.seconds)
        server.should_exit = router.is_draining = True
        await asyncio.sleep(shutdown.seconds)
        for answer in router.answers:
            answer.failed(shutting_down())
        router.dispatcher.fail_unpromised_tasks()
        await asyncio.sleep(LAST_WORDS_SECONDS)

    async def answer_all() -> None:
        await server.serve([listener])
        await videos.finish()

    tending = [background.tend()] if background else []
    await while_running(answer_all(), drain(), announce(), router.run(), videos.tend(), *tending)
