"""Runs media tasks on threads of their own: one for the model, and two for quick work."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor

from baton.protocol.media import EncodeItem, InvalidTask, TaskInput, TaskResult, is_quick
from baton.protocol.messages import Accepted, Busy, Failed, Task, TaskDone, TaskProgress
from baton.protocol.workers import Totals
from baton.runtime.startup import first_line
from baton.worker.sessions import Session

log = logging.getLogger(__name__)

MOST_QUICK = 32

ReportProgress = Callable[[float], None]
"""Hears how much is done, and raises if the task is no longer wanted."""
RunTask = Callable[[TaskInput, ReportProgress], TaskResult]
SendEmbeddings = Callable[[EncodeItem, bytes], Awaitable[None]]


class TaskCancelled(Exception):
    pass


class TaskRunner:
    def __init__(
        self, perform: RunTask, totals: Totals, changed: Callable[[], None], deliver: SendEmbeddings | None = None
    ) -> None:
        self._perform = perform
        self._totals = totals
        self._changed = changed
        self._deliver = deliver
        self._lanes = {True: ThreadPoolExecutor(2, "quick"), False: ThreadPoolExecutor(1, "media")}
        self._in_lane = {True: 0, False: 0}
        """A task that is cancelled counts until its thread is free."""
        self._running: dict[tuple[Session, str], asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return len(self._running)

    @property
    def room(self) -> int:
        """Slow work waits at a router, from where it can still go to another worker."""
        return int(not self._in_lane[False])

    def offer(self, session: Session, task: Task, is_open: bool) -> None:
        has_room = self._in_lane[True] < MOST_QUICK if is_quick(task.work) else self.room
        if not (is_open and has_room) or (session, task.id) in self._running:
            session.events.append(Busy(task.id))
            return

        def progress(fraction: float) -> None:
            session.events.append(TaskProgress(task.id, fraction))
            self._changed()

        self._totals.jobs += not is_quick(task.work)
        session.events.append(Accepted(task.id))
        running = self._running[session, task.id] = asyncio.create_task(
            self._see_through(session, task, outcome := self.start(task.work, progress))
        )
        running.add_done_callback(lambda _: (outcome.cancel(), self._running.pop((session, task.id)), self._changed()))

    def start(
        self, work: TaskInput, progress: Callable[[float], None] = lambda _: None
    ) -> "asyncio.Future[TaskResult]":
        """Cancelling the future stops the work at its next report."""
        loop, quick, is_unwanted = asyncio.get_running_loop(), is_quick(work), threading.Event()

        def report(fraction: float) -> None:
            if is_unwanted.is_set():
                raise TaskCancelled
            loop.call_soon_threadsafe(progress, fraction)

        def timed() -> TaskResult:
            began = time.monotonic()
            try:
                return self._perform(work, report)
            finally:
                self._totals.busy_seconds += 0 if quick else time.monotonic() - began

        def left() -> None:
            self._in_lane[quick] -= 1
            self._changed()

        self._in_lane[quick] += 1
        queued: Future[TaskResult] = self._lanes[quick].submit(timed)
        queued.add_done_callback(lambda _: loop.call_soon_threadsafe(left))
        outcome = asyncio.wrap_future(queued)
        outcome.add_done_callback(lambda _: is_unwanted.set())
        return outcome

    async def _see_through(self, session: Session, task: Task, outcome: "asyncio.Future[TaskResult]") -> None:
        try:
            result = await outcome
            if isinstance(task.work, EncodeItem) and self._deliver:
                await self._deliver(task.work, result.files[0].data)
                result = TaskResult()
        except InvalidTask as refusal:
            result = TaskResult(refusal=str(refusal), param=refusal.param)
        except Exception as error:  # models raise many kinds, and the next task may well succeed
            log.warning("a task failed: %s", first_line(error), exc_info=not isinstance(error, ConnectionError))
            session.events.append(Failed(task.id, first_line(error)[:300]))
            return
        session.events.append(TaskDone(task.id, result))

    def fail_all(self, reason: str) -> None:
        for (session, task_id), running in self._running.items():
            if running.cancel():
                session.events.append(Failed(task_id, reason))

    def cancel(self, session: Session, task_id: str | None = None) -> None:
        """Without an id, all of the session's."""
        for (owner, running_id), running in self._running.items():
            if owner is session and task_id in (None, running_id):
                running.cancel()
