"""Threads for clients' work. Each tenant has its own few, so none waits for another's, and recovery for nobody's."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import ParamSpec, TypeVar
from weakref import WeakValueDictionary

from protocol.isolation.tenants import TENANT

P = ParamSpec("P")
T = TypeVar("T")

THREADS_PER_TENANT = min(8, max(2, (os.cpu_count() or 1) // 2))

_pool = ThreadPoolExecutor(64 * THREADS_PER_TENANT, "tenant")
_slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Ends work that nobody waits for any more. Like asyncio's, it passes through `except Exception`."""


def is_cancelled() -> bool:
    """Whether the task that began this thread's work has been cancelled."""
    return (event := _cancelled.get()) is not None and event.is_set()


async def on_tenant_thread(work: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """If it is cancelled, it still returns only once the work has ended, so that the tenant is charged until then."""
    async with _slots.setdefault(TENANT.get(), asyncio.Semaphore(THREADS_PER_TENANT)):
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
