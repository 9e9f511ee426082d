"""Sets up a server process: its logging, its signal handlers and its event loop."""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable

import uvloop

from baton.runtime.logs import REQUEST_LOG, JsonFormatter
from baton.runtime.settings import LogSettings
from baton.runtime.shutdown import Shutdown

INTERRUPT_SECONDS = 3.0
"""The longest that a process drains after Ctrl-C."""


def start_logging(settings: LogSettings, name: str) -> None:
    pattern = f"%(asctime)s %(levelname)-7s {name:<7} %(message)s"
    logging.basicConfig(level=settings.log_level.upper(), format=pattern, datefmt="%H:%M:%S")
    if settings.log_format == "json":
        logging.captureWarnings(True)
        for handler in logging.getLogger().handlers:
            handler.setFormatter(JsonFormatter(name))
    else:
        logging.getLogger(REQUEST_LOG).disabled = True
    for chatty in ("httpx", "httpx2", "httpcore", "httpcore2", "uvicorn"):
        logging.getLogger(chatty).setLevel(logging.WARNING)


def run_until_signalled(main: Callable[[Shutdown], Awaitable[None]], drain_seconds: float) -> None:
    """Runs `main` on uvloop, with a `Shutdown` that signals set.

    SIGTERM asks for a full drain, and Ctrl-C for a short one. A second Ctrl-C ends the process at once.
    """

    async def run() -> None:
        shutdown, loop = Shutdown(), asyncio.get_running_loop()

        def on_signal(number: int) -> None:
            if not shutdown.is_set():
                seconds = min(drain_seconds, INTERRUPT_SECONDS) if number == signal.SIGINT else drain_seconds
                shutdown.ask(number, seconds)
            elif number == signal.SIGINT:
                os._exit(130)

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, on_signal, number)
        await main(shutdown)

    uvloop.run(run())
