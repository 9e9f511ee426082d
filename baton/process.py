"""What every server process does first: logging, signals and the event loop."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable

import uvloop

from baton.settings import LogSettings


def start_logging(settings: LogSettings, name: str) -> None:
    pattern = f"%(asctime)s %(levelname)-7s {name:<7} %(message)s"
    logging.basicConfig(level=settings.log_level.upper(), format=pattern, datefmt="%H:%M:%S")
    for chatty in ("httpx", "httpx2", "httpcore", "httpcore2", "uvicorn"):
        logging.getLogger(chatty).setLevel(logging.WARNING)


def run_until_signalled(main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """The first SIGINT or SIGTERM sets the event. A second one ends the process at once."""

    async def run() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()

        def signalled(number: int) -> None:
            if stop.is_set():
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            stop.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, signalled, number)
        await main(stop)

    uvloop.run(run())
