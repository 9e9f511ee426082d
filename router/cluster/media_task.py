"""Sees media tasks through: waits for a worker with room, and tries another if that one is lost."""

import asyncio
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

from baton.protocol.media import TaskInput, TaskResult, is_quick
from baton.protocol.messages import Busy, Event, Failed, Task, TaskDone, TaskProgress
from baton.router.cluster.placement import rendezvous
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.errors import ApiError, no_worker_came, queue_full, shutting_down, stayed_busy
from baton.router.settings import RouterSettings
from baton.runtime.isolation.tenants import TENANT

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.1

Workers = Callable[[], list[WorkerHandle]]
Tried = Callable[[WorkerHandle, float, bool], None]
"""Is told of a worker that had the task: since when, by the steady clock, and whether it failed."""


@dataclass(eq=False)
class _Errand:
    queue: str
    workers: Workers
    work: TaskInput
    affinity: str | None
    patience: float
    progress: Callable[[float], None]
    tried: Tried
    deadline: float | None = None
    """For getting a worker, by the loop's clock."""
    has_had_its_turn: bool = False
    failed_on: list[WorkerHandle] = field(default_factory=list)
    tenant: str = field(default_factory=TENANT.get)
    is_shed: bool = False


class _Attempt:
    def __init__(self, progress: Callable[[float], None]) -> None:
        self.end: asyncio.Future[TaskDone | Busy | Failed] = asyncio.get_running_loop().create_future()
        self._progress = progress

    def on_event(self, worker: WorkerHandle, event: Event) -> None:
        if isinstance(event, TaskProgress):
            self._progress(event.fraction)
        elif isinstance(event, TaskDone | Busy | Failed) and not self.end.done():
            self.end.set_result(event)

    def on_lost(self, worker: WorkerHandle) -> None:
        self.on_event(worker, Failed("", "it was lost"))


class Errands:
    def __init__(self, settings: RouterSettings) -> None:
        self.recoveries = 0
        self._settings = settings
        self._queued: defaultdict[str, dict[_Errand, asyncio.Timeout]] = defaultdict(dict)
        self._turns: defaultdict[tuple[str, str | None], asyncio.Lock] = defaultdict(asyncio.Lock)
        """A task waits for its tenant's turn at a queue, and then for the queue's. So tenants alternate."""
        self._last_staffed: defaultdict[str, float] = defaultdict(float)
        self._limits: set[asyncio.Timeout] = set()
        self._news = asyncio.Event()

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queued.values()))

    def workers_changed(self) -> None:
        if self.waiting:
            self._news.set()
            self._news.clear()

    def check_room(self, queue: str, workers: Workers) -> None:
        """Each pool has a queue of its own. A full one sheds the last task of the tenant that has the most in it."""
        free = sum(worker.takes_jobs and worker.room > 0 for worker in workers())
        waiting = {errand: limit for errand, limit in self._queued[queue].items() if not errand.is_shed}
        if len(waiting) < self._settings.max_queue_size + free:
            return
        counts = Counter(errand.tenant for errand in waiting)
        unpromised = (errand for errand in reversed(waiting) if errand.deadline and not waiting[errand].expired())
        victim = max(unpromised, key=lambda errand: counts[errand.tenant], default=None)
        if victim is None or counts[victim.tenant] <= counts[TENANT.get()] + 1:
            raise queue_full()
        victim.is_shed = True
        waiting[victim].reschedule(0)

    def give_up(self) -> None:
        """Fails the tasks that were not promised."""
        for limit in self._limits:
            limit.reschedule(0)

    async def run(
        self,
        queue: str,
        workers: Workers,
        work: TaskInput,
        param: str | None = None,
        *,
        affinity: str | None = None,
        is_promised: bool = False,
        patience: float | None = None,
        progress: Callable[[float], None] = lambda _: None,
        tried: Tried = lambda *_: None,
    ) -> TaskResult:
        """A tenant's tasks of one queue start in order. A promised one waits however busy the workers are.

        `patience` is how long it waits if there are none.
        """
        patience = self._settings.recovery_timeout if patience is None else patience
        errand = _Errand(queue, workers, work, affinity, patience, progress, tried)
        if not is_promised:
            errand.deadline = asyncio.get_running_loop().time() + max(self._settings.queue_timeout, 0.01)
            if not is_quick(work):
                self.check_room(queue, workers)
        try:
            async with asyncio.timeout(None) as limit:
                self._limits |= set() if is_promised else {limit}
                outcome = await self._see_through(errand)
        except TimeoutError:
            raise shutting_down() from None
        finally:
            self._limits.discard(limit)
        if outcome.refusal:
            raise ApiError(400, outcome.refusal, param=outcome.param or param, code="invalid_media")
        return outcome

    async def _see_through(self, errand: _Errand) -> TaskResult:
        while True:
            worker = await self._wait_for_worker(errand)
            attempt, task = _Attempt(errand.progress), Task(secrets.token_hex(8), errand.work)
            worker.assign(task, attempt)
            began, end = time.monotonic(), None
            try:
                end = await attempt.end
            finally:
                worker.cancel(task.id)
                if not isinstance(end, Busy):
                    errand.tried(worker, began, isinstance(end, Failed))
            if isinstance(end, TaskDone):
                return end.outcome
            errand.has_had_its_turn = True
            if isinstance(end, Busy):
                await asyncio.sleep(LOOK_SECONDS * is_quick(errand.work))
                if errand.deadline is not None and errand.deadline < asyncio.get_running_loop().time():
                    raise stayed_busy()
                continue
            errand.failed_on.append(worker)
            errand.deadline, story = None, f"{worker.info.role} worker {worker.info.id} failed: {end.reason}"
            if (failures := len(errand.failed_on)) >= self._settings.max_failures:
                message = f"The request failed {failures} times in a row; the last time, {story}."
                raise ApiError(503, message, code="worker_failed")
            self.recoveries += 1
            log.info("a task starts again: %s", story)

    async def _wait_for_worker(self, errand: _Errand) -> WorkerHandle:
        since, skips = time.monotonic(), errand.has_had_its_turn or is_quick(errand.work)
        try:
            async with asyncio.timeout_at(errand.deadline) as limit, AsyncExitStack() as turns:
                self._queued[errand.queue][errand] = limit
                for tenant in () if skips else (errand.tenant, None):
                    await turns.enter_async_context(self._turns[errand.queue, tenant])
                return await self._choose(errand, since)
        except TimeoutError:
            raise queue_full() if errand.is_shed else stayed_busy() from None
        finally:
            del self._queued[errand.queue][errand]

    async def _choose(self, errand: _Errand, since: float) -> WorkerHandle:
        while True:
            if able := [worker for worker in errand.workers() if worker.takes_jobs]:
                self._last_staffed[errand.queue] = time.monotonic()
                # A broken worker fails at once, and so is always the one that is free.
                able = [worker for worker in able if worker not in errand.failed_on] or able
                if errand.affinity:  # it is worth waiting for, since it may have the result already
                    able = [rendezvous(errand.affinity, able)]
                if free := [worker for worker in able if is_quick(errand.work) or worker.room > 0]:
                    return min(free, key=lambda worker: worker.num_jobs)
            elif time.monotonic() - max(since, self._last_staffed[errand.queue]) > errand.patience:
                raise no_worker_came()
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS):
                    await self._news.wait()
