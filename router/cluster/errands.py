"""Sees media tasks through: waits for a worker with room, and tries another if that one is lost."""

import asyncio
import logging
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress

from protocol.media import Outcome, Work, is_quick
from protocol.messages import Busy, Done, Event, Failed, Progress, Task
from router.cluster.link import Link
from router.cluster.placement import rendezvous
from router.errors import ApiError
from router.settings import RouterSettings

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.1

Workers = Callable[[], list[Link]]


class _Attempt:
    def __init__(self, progress: Callable[[float], None]) -> None:
        self.end: asyncio.Future[Done | Busy | Failed] = asyncio.get_running_loop().create_future()
        self._progress = progress

    def on_event(self, link: Link, event: Event) -> None:
        if isinstance(event, Progress):
            self._progress(event.fraction)
        elif isinstance(event, Done | Busy | Failed) and not self.end.done():
            self.end.set_result(event)

    def on_lost(self, link: Link) -> None:
        self.on_event(link, Failed("", "it was lost"))


class Errands:
    def __init__(self, settings: RouterSettings) -> None:
        self.recoveries = 0
        self._queued: Counter[str] = Counter()
        self._settings = settings
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._news = asyncio.Event()

    @property
    def waiting(self) -> int:
        return self._queued.total()

    def workers_changed(self) -> None:
        if self.waiting:
            self._news.set()
            self._news.clear()

    def check_room(self, queue: str, workers: Workers) -> None:
        """Each pool has a queue of its own, so one that is swamped does not shut the others."""
        free = sum(link.takes_jobs and link.room > 0 for link in workers())
        if self._queued[queue] >= self._settings.max_queue_size + free:
            raise ApiError(429, "Every worker is busy and the queue is full; try again later.", code="queue_full")

    async def run(
        self,
        queue: str,
        workers: Workers,
        work: Work,
        param: str | None = None,
        *,
        affinity: str | None = None,
        is_promised: bool = False,
        progress: Callable[[float], None] = lambda _: None,
    ) -> Outcome:
        """Tasks of one queue start in order. A promised one waits however busy the workers are."""
        if not (is_promised or is_quick(work)):
            self.check_room(queue, workers)
        failures = 0
        while True:
            link = await self._wait_for_worker(queue, workers, work, affinity, is_promised, goes_first=failures > 0)
            attempt, task = _Attempt(progress), Task(secrets.token_hex(8), work)
            link.assign(task, attempt)
            try:
                end = await attempt.end
            finally:
                link.cancel(task.id)
            if isinstance(end, Done):
                if end.outcome.refusal:
                    raise ApiError(400, end.outcome.refusal, param=end.outcome.param or param, code="invalid_media")
                return end.outcome
            if isinstance(end, Busy):
                await asyncio.sleep(LOOK_SECONDS * is_quick(work))
                continue
            failures, story = failures + 1, f"{link.info.role} worker {link.info.id} failed: {end.reason}"
            if failures >= self._settings.max_failures:
                message = f"The request failed {failures} times in a row; the last time, {story}."
                raise ApiError(503, message, code="worker_failed")
            self.recoveries += 1
            log.info("a task starts again: %s", story)

    async def _wait_for_worker(
        self, queue: str, workers: Workers, work: Work, affinity: str | None, is_promised: bool, goes_first: bool
    ) -> Link:
        self._queued[queue] += 1
        try:
            async with asyncio.timeout(None if is_promised or goes_first else max(self._settings.queue_timeout, 0.01)):
                async with nullcontext() if goes_first or is_quick(work) else self._turns[queue]:
                    return await self._choose(workers, work, affinity)
        except TimeoutError:
            raise ApiError(429, "Every worker stayed busy; try again later.", code="queue_timeout") from None
        finally:
            self._queued[queue] -= 1

    async def _choose(self, workers: Workers, work: Work, affinity: str | None) -> Link:
        last_seen = time.monotonic()
        while True:
            if able := [link for link in workers() if link.takes_jobs]:
                last_seen = time.monotonic()
                if affinity:  # it is worth waiting for, since it may have the result already
                    able = [rendezvous(affinity, able)]
                if free := [link for link in able if is_quick(work) or link.room > 0]:
                    return min(free, key=lambda link: link.num_jobs)
            elif time.monotonic() - last_seen > self._settings.recovery_timeout:
                raise ApiError(503, "No worker came to take the request; try again.", code="no_workers")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), LOOK_SECONDS)
