"""Graceful shutdown: the event that tells a server process to end, and a way to end its background tasks with it."""

import asyncio
from collections.abc import Awaitable


class Shutdown(asyncio.Event):
    """An event that is set when the process should finish its work and exit."""

    seconds = 0.0
    """How long the process may take to finish its work."""
    signal = 0
    """The number of the signal that asked for the shutdown. A supervisor passes it on to its children."""

    def ask(self, signal: int, seconds: float) -> None:
        self.signal, self.seconds = signal, seconds
        self.set()


async def while_running(main: Awaitable[object], *background: Awaitable[object]) -> None:
    """Runs all the awaitables until one of them ends, cancels the rest, and raises that one's error, if any."""
    tasks = [asyncio.ensure_future(each) for each in (main, *background)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
