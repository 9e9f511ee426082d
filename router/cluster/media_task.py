"""One media task, through as many attempts as it takes.

One worker does a task whole, so a task whose worker fails goes back to the queue and starts again on another.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from baton.protocol.media import TaskInput, TaskResult, is_quick
from baton.protocol.messages import Accepted, Busy, Event, Failed, Task, TaskDone, TaskProgress
from baton.router.cluster.fair_queue import FairQueue, Rank
from baton.router.cluster.placement import rendezvous
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.errors import ApiError, no_worker_came, stayed_busy
from baton.router.settings import RouterSettings
from baton.runtime.isolation.tenants import TENANT
from baton.runtime.logs import REQUEST_ID

log = logging.getLogger(__name__)

BUSY_BACK_OFF_SECONDS = 0.1
"""How long a quick task waits after `Busy`. Workers do not report their room for such tasks, so it has to poll."""

ListWorkers = Callable[[], list[WorkerHandle]]


class TaskObserver(Protocol):
    """Follows a task's attempts, for its request's timeline."""

    def task_began(self, worker_id: str) -> None: ...

    def task_failed(self, cause: str) -> None: ...


class TaskRequest(NamedTuple):
    """A task's input, and how to run it."""

    work: TaskInput
    workers: ListWorkers
    affinity: str | None
    """Tasks with the same affinity go to the same worker."""
    is_promised: bool
    """Whether its client has been told that it is under way. It is then never shed, and outwaits busy workers."""
    no_worker_timeout: float
    """How many seconds it waits while there are no workers at all. The default is `--recovery-timeout`."""
    on_progress: Callable[[float], None]
    """Is called with the fraction of the task that is done."""
    observer: TaskObserver | None


class _Attempt(NamedTuple):
    worker: WorkerHandle
    task_id: str


class MediaTask:
    def __init__(
        self,
        request: TaskRequest,
        rank: Rank,
        queue: FairQueue["MediaTask"],
        settings: RouterSettings,
        requeued: Callable[[bool], None],
    ) -> None:
        """`requeued` is called when the task has gone back to the queue, with whether a failure was the cause."""
        self.tenant = self.group = TENANT.get()
        self.rank = rank
        self.weight = 1.0
        self.goes_first = False
        self.outcome: asyncio.Future[TaskResult | ApiError] = asyncio.get_running_loop().create_future()
        self._request = request
        self._request_id = REQUEST_ID.get()
        self._is_quick = is_quick(request.work)
        self._queue = queue
        self._max_failures = settings.max_failures
        self._requeued = requeued
        self._attempt: _Attempt | None = None
        self._failed_on: list[WorkerHandle] = []
        self._not_before = self._last_saw_workers = now = time.monotonic()
        self._deadline = None if request.is_promised else now + settings.queue_timeout
        """When it stops waiting for a busy worker. A task that is promised or being recovered has no deadline."""

    @property
    def done(self) -> bool:
        return self.outcome.done()

    @property
    def can_be_shed(self) -> bool:
        return self._deadline is not None

    @property
    def pool_has_room(self) -> bool:
        return any(map(self._has_room, self._ready_workers()))

    def _ready_workers(self) -> list[WorkerHandle]:
        return [worker for worker in self._request.workers() if worker.takes_jobs]

    def _has_room(self, worker: WorkerHandle) -> bool:
        return self._is_quick or worker.room > 0

    def try_start(self, now: float) -> bool:
        if now < self._not_before or not (workers := self._ready_workers()):
            return False
        # A broken worker fails at once, and so is always the one that is free.
        workers = [worker for worker in workers if worker not in self._failed_on] or workers
        if self._request.affinity:  # that worker is worth waiting for, since it may have the result cached
            workers = [rendezvous(self._request.affinity, workers)]
        if not (free := list(filter(self._has_room, workers))):
            return False
        worker, task = min(free, key=lambda worker: worker.num_jobs), Task(secrets.token_hex(8), self._request.work)
        self._attempt = _Attempt(worker, task.id)
        self._queue.began(self)
        self._queue.charge(self, 1)
        worker.assign(task, self)
        return True

    def check_timeouts(self, now: float) -> ApiError | None:
        if self._ready_workers():
            self._last_saw_workers = now
        elif now - self._last_saw_workers > self._request.no_worker_timeout:
            return no_worker_came()
        return stayed_busy() if self._is_past_deadline(now) else None

    def _is_past_deadline(self, now: float) -> bool:
        return self._deadline is not None and now > self._deadline

    def on_event(self, worker: WorkerHandle, event: Event) -> None:
        if self.done:  # its caller was cancelled, and has not yet run `end_attempt`
            return
        match event:
            case Accepted() if observer := self._request.observer:
                observer.task_began(worker.info.id)
            case TaskProgress():
                self._request.on_progress(event.fraction)
            case TaskDone():
                self.end_attempt()
                self.outcome.set_result(event.outcome)
            case Busy():
                self.end_attempt()
                now = time.monotonic()
                if self._is_quick:
                    self._not_before = now + BUSY_BACK_OFF_SECONDS
                if self._is_past_deadline(now):
                    self.fail(stayed_busy())
                else:
                    self._requeue(after_failure=False)
            case Failed():
                self._recover(worker, event.reason)

    def on_lost(self, worker: WorkerHandle) -> None:
        self.on_event(worker, Failed("", "it was lost"))

    def _recover(self, worker: WorkerHandle, reason: str) -> None:
        self.end_attempt()
        self._failed_on.append(worker)
        self._deadline = None
        cause = f"{worker.info.role} worker {worker.info.id} failed: {reason}"
        if observer := self._request.observer:
            observer.task_failed(cause)
        if (failures := len(self._failed_on)) >= self._max_failures:
            message = f"The request failed {failures} times in a row; the last time, {cause}."
            self.fail(ApiError(503, message, code="worker_failed"))
            return
        log.info("a task starts again: %s", cause, extra={"fields": {"request_id": self._request_id}})
        self._requeue(after_failure=True)

    def _requeue(self, after_failure: bool) -> None:
        self.goes_first, self._last_saw_workers = True, time.monotonic()
        self._queue.add(self)
        self._requeued(after_failure)

    def end_attempt(self) -> None:
        """Takes the task off its worker, if it is on one."""
        attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.worker.cancel(attempt.task_id)
            self._queue.ended(self)

    def fail(self, error: ApiError) -> None:
        self.end_attempt()
        if not self.done:
            self.outcome.set_result(error)
