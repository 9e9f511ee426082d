"""Copies KV blocks out of the pool and into it, in order, on a thread that runs beside the steps.

A copy holds its blocks until it is done, so no other job is given them even if their own job ends meanwhile.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from baton.engine.engine import Engine
from baton.kv_transfer.interface import Payload

T = TypeVar("T")


class KVCopier:
    """Starts copies from the event loop, and calls each one's `done` back on the event loop."""

    def __init__(self, engine: Engine, on_blocks_freed: Callable[[], None]) -> None:
        self._cache = engine.cache
        self._kv = engine.scheduler.kv
        self._on_blocks_freed = on_blocks_freed
        self._thread = ThreadPoolExecutor(1, "copy")
        self._loop = asyncio.get_running_loop()
        self._failure: asyncio.Future[None] = self._loop.create_future()

    def read(self, group: int, blocks: list[int], on_device: bool, done: Callable[[Payload], None]) -> None:
        self._run(self._kv.pin(group, blocks), lambda: self._cache.read(blocks, on_device, group), done)

    def write(self, group: int, blocks: list[int], payload: Payload, done: Callable[[], None]) -> None:
        self._run(self._kv.pin(group, blocks), lambda: self._cache.write(blocks, payload, group), lambda _: done())

    async def run_unpinned(self, copy: Callable[[], T]) -> T:
        """Runs a copy whose caller looks after the blocks itself."""
        return await self._loop.run_in_executor(self._thread, copy)

    def _run(self, unpin: Callable[[], bool], copy: Callable[[], T], done: Callable[[T], None]) -> None:
        def finished(future: asyncio.Future[T]) -> None:
            if self._failure.done():
                return
            if error := future.exception():
                self._failure.set_exception(error)
                return
            if unpin():
                self._on_blocks_freed()
            done(future.result())

        self._loop.run_in_executor(self._thread, copy).add_done_callback(finished)

    async def run(self) -> None:
        """Raises the first error of any copy, which ends the worker: that device or rank cannot be trusted again."""
        try:
            await self._failure
        finally:
            self._thread.shutdown(wait=False)
