"""Runs media tasks off the event loop: one thread runs the model, and two do quick work such as preprocessing."""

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

MAX_QUICK_TASKS = 32

ReportProgress = Callable[[float], None]
"""A task calls this with the fraction that it has done. It raises `TaskCancelled` if the task has been cancelled."""
RunTask = Callable[[TaskInput, ReportProgress], TaskResult]
SendEmbeddings = Callable[[EncodeItem, bytes], Awaitable[None]]


class TaskCancelled(Exception):
    """Raised on a task's thread to stop work that nobody waits for any more."""


class _Lane:
    """A thread pool, and the number of tasks that are queued or running in it."""

    def __init__(self, num_threads: int, name: str) -> None:
        self.threads = ThreadPoolExecutor(num_threads, name)
        self.num_tasks = 0
        """A cancelled task counts until its thread is free."""


class TaskRunner:
    """Admits the tasks that routers offer, runs them, and reports their progress and results."""

    def __init__(
        self, run_task: RunTask, totals: Totals, wake: Callable[[], None], send_embeddings: SendEmbeddings | None = None
    ) -> None:
        self._run_task = run_task
        self._totals = totals
        self._wake = wake
        self._send_embeddings = send_embeddings
        self._quick_lane = _Lane(2, "quick")
        self._model_lane = _Lane(1, "media")
        self._running: dict[tuple[Session, str], asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return len(self._running)

    @property
    def room(self) -> int:
        """The model takes one task at a time. Others wait at a router, from where they can go to another worker."""
        return 0 if self._model_lane.num_tasks else 1

    def offer(self, session: Session, task: Task, is_ready: bool) -> None:
        """Answers an offered task with `Accepted` or `Busy`. `is_ready` says whether the worker takes new work."""
        key, quick = (session, task.id), is_quick(task.work)
        has_room = self._quick_lane.num_tasks < MAX_QUICK_TASKS if quick else self.room > 0
        if not (is_ready and has_room) or key in self._running:
            session.events.append(Busy(task.id))
            return

        def on_progress(fraction: float) -> None:
            session.events.append(TaskProgress(task.id, fraction))
            self._wake()

        def on_done(_task: object) -> None:
            future.cancel()
            del self._running[key]
            self._wake()

        if not quick:
            self._totals.jobs += 1
        session.events.append(Accepted(task.id))
        future = self.start(task.work, on_progress)
        self._running[key] = asyncio.create_task(self._report_result(session, task, future))
        self._running[key].add_done_callback(on_done)

    def start(
        self, work: TaskInput, on_progress: Callable[[float], None] = lambda _: None
    ) -> "asyncio.Future[TaskResult]":
        """Queues work with no admission check. Cancelling the future stops the work at its next progress report."""
        loop, quick, is_cancelled = asyncio.get_running_loop(), is_quick(work), threading.Event()
        lane = self._quick_lane if quick else self._model_lane

        def report(fraction: float) -> None:
            if is_cancelled.is_set():
                raise TaskCancelled
            loop.call_soon_threadsafe(on_progress, fraction)

        def run_timed() -> TaskResult:
            began = time.monotonic()
            try:
                return self._run_task(work, report)
            finally:
                if not quick:
                    self._totals.busy_seconds += time.monotonic() - began

        def leave_lane() -> None:
            lane.num_tasks -= 1
            self._wake()

        lane.num_tasks += 1
        queued: Future[TaskResult] = lane.threads.submit(run_timed)
        queued.add_done_callback(lambda _: loop.call_soon_threadsafe(leave_lane))
        future = asyncio.wrap_future(queued)
        future.add_done_callback(lambda _: is_cancelled.set())
        return future

    async def _report_result(self, session: Session, task: Task, future: "asyncio.Future[TaskResult]") -> None:
        try:
            result = await future
            if isinstance(task.work, EncodeItem) and self._send_embeddings:
                await self._send_embeddings(task.work, result.files[0].data)
                result = TaskResult()
        except InvalidTask as refusal:
            result = TaskResult(refusal=str(refusal), param=refusal.param)
        except Exception as error:  # Models raise many kinds of error, and the next task may well succeed.
            log.warning("a task failed: %s", first_line(error), exc_info=not isinstance(error, ConnectionError))
            session.events.append(Failed(task.id, first_line(error)[:300]))
            return
        session.events.append(TaskDone(task.id, result))

    def fail_all(self, reason: str) -> None:
        for (session, task_id), running in self._running.items():
            if running.cancel():
                session.events.append(Failed(task_id, reason))

    def cancel(self, session: Session, task_id: str | None = None) -> None:
        """Cancels one of a session's tasks, or all of them if no id is given."""
        for (owner, running_id), running in self._running.items():
            if owner is session and task_id in (None, running_id):
                running.cancel()
