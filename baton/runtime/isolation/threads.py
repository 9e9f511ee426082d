"""A thread pool for clients' CPU work, with a few threads for each tenant.

No tenant waits for another tenant's work, and the recovery of streams waits for none of it.
"""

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
    """A semaphore for one tenant's threads. A free thread goes to the task whose first request for one was earliest.

    So a request that has been parsed is finished before more are parsed, and few requests hold their parsed bodies in
    memory at once.
    """

    def __init__(self) -> None:
        self._free = THREADS_PER_TENANT
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []

    async def __aenter__(self) -> None:
        number = next(_numbers)
        first_number = _first_numbers.setdefault(asyncio.current_task() or self, number)
        granted = asyncio.get_running_loop().create_future()
        heappush(self._waiting, (first_number, number, granted))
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
            _, _, granted = heappop(self._waiting)
            if not granted.cancelled():
                self._free -= 1
                granted.set_result(None)


_pool = ThreadPoolExecutor(64 * THREADS_PER_TENANT, "tenant")
_slots: WeakValueDictionary[str, _Slots] = WeakValueDictionary()
_first_numbers: WeakKeyDictionary[object, int] = WeakKeyDictionary()
_numbers = count()
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Ends work that nobody waits for any more. Like `asyncio.CancelledError`, it passes through `except Exception`."""


def is_cancelled() -> bool:
    """Whether the task that began this thread's work has been cancelled."""
    return (event := _cancelled.get()) is not None and event.is_set()


async def on_tenant_thread(work: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Runs `work` on one of the current tenant's threads.

    If the calling task is cancelled, this still waits until the work has ended, so that the tenant is charged for the
    thread until then.
    """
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
            running.exception()  # retrieve it, so that asyncio does not log an error that nobody waits for
            raise
        try:
            return running.result()
        finally:
            del running  # otherwise an error's traceback keeps the work's data until the next garbage collection
