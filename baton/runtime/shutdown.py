"""How a server process is told to end, and how its background tasks end with it."""

import asyncio
from collections.abc import Awaitable


class Shutdown(asyncio.Event):
    """Set when the process should finish its work and exit."""

    seconds = 0.0
    """How long it may take over that."""
    signal = 0

    def ask(self, signal: int, seconds: float) -> None:
        self.signal, self.seconds = signal, seconds
        self.set()


async def while_running(main: Awaitable[object], *background: Awaitable[object]) -> None:
    """Runs until any of them ends, cancels the rest, and raises what that one raised."""
    tasks = [asyncio.ensure_future(each) for each in (main, *background)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
