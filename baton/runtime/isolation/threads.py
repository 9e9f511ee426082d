"""Threads for clients' work. Each tenant has its own few, so none waits for another's, and recovery for nobody's."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import ParamSpec, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from baton.runtime.isolation.tenants import TENANT

P = ParamSpec("P")
T = TypeVar("T")

THREADS_PER_TENANT = min(8, max(2, (os.cpu_count() or 1) // 2))


class _Slots:
    """One tenant's threads. A free one goes to the task that first asked for any.

    So a request that has been parsed is finished before more are, and few hold their parsed bodies at once.
    """

    def __init__(self) -> None:
        self._free = THREADS_PER_TENANT
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []

    async def __aenter__(self) -> None:
        loop, number = asyncio.get_running_loop(), next(_numbers)
        seniority = _seniority.setdefault(asyncio.current_task() or self, number)
        heappush(self._waiting, (seniority, number, granted := loop.create_future()))
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self._release()
            raise

    async def __aexit__(self, *_: object) -> None:
        asyncio.get_running_loop().call_soon(self._release)  # by then, this task has asked for its next thread

    def _release(self) -> None:
        self._free += 1
        self._grant()

    def _grant(self) -> None:
        while self._free and self._waiting:
            if not (granted := heappop(self._waiting)[2]).cancelled():
                self._free -= 1
                granted.set_result(None)


_pool = ThreadPoolExecutor(64 * THREADS_PER_TENANT, "tenant")
_slots: WeakValueDictionary[str, _Slots] = WeakValueDictionary()
_seniority: WeakKeyDictionary[object, int] = WeakKeyDictionary()
_numbers = count()
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Ends work that nobody waits for any more. Like asyncio's, it passes through `except Exception`."""


def is_cancelled() -> bool:
    """Whether the task that began this thread's work has been cancelled."""
    return (event := _cancelled.get()) is not None and event.is_set()


async def on_tenant_thread(work: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """If it is cancelled, it still returns only once the work has ended, so that the tenant is charged until then."""
    async with _slots.setdefault(TENANT.get(), _Slots()):
        context, cancelled = copy_context(), threading.Event()
        context.run(_cancelled.set, cancelled)
        running = asyncio.wrap_future(_pool.submit(context.run, partial(work, *arguments, **options)))
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            cancelled.set()
            while not running.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([running])
            running.exception()  # nobody is left to hear of it
            raise
        try:
            return running.result()
        finally:
            del running  # or an error's traceback would keep the work's data until the next garbage collection
