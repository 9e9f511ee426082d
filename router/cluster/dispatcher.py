"""The queue of jobs that no worker has taken yet. While they wait here they hold nothing."""

import asyncio
import time
from bisect import insort
from dataclasses import dataclass
from itertools import count

from protocol.jobs import Job
from router.cluster.fleet import ServedModel
from router.cluster.generation import Consumer, Generation
from router.errors import ApiError
from router.settings import RouterSettings

SWEEP_SECONDS = 0.1


@dataclass
class _Entry:
    generation: Generation
    arrival: int
    deadline: float

    @property
    def rank(self) -> tuple[bool, int]:
        return not self.generation.job.recovered, self.arrival


class Dispatcher:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._queue: list[_Entry] = []
        self._arrivals = count()
        self._dispatch_pending = False
        self.recoveries = 0

    def __len__(self) -> int:
        return sum(not entry.generation.done for entry in self._queue)

    def submit(self, model: ServedModel, jobs: list[tuple[Job, Consumer]]) -> list[Generation]:
        """All of a request's jobs, or a 429."""
        generations = [self._submit(model, job, consumer) for job, consumer in jobs]
        self._dispatch()
        if len(self._queue) > self._settings.max_queue_size and self._queue[-1].generation in generations:
            for generation in generations:
                generation.cancel()
            raise ApiError(429, "Every worker is busy and the queue is full; try again later.", code="queue_full")
        return generations

    def _submit(self, model: ServedModel, job: Job, consumer: Consumer) -> Generation:
        settings = self._settings

        def requeue(generation: Generation) -> None:
            if generation.job.recovered:
                self.recoveries += 1
                entry.deadline = time.monotonic() + settings.recovery_timeout
            self._insert(entry)  # at its old place
            self.dispatch_soon()

        local_tokens = settings.local_prefill_tokens if settings.split == "auto" else 0
        generation = Generation(model, job, local_tokens, consumer, requeue)
        entry = _Entry(generation, next(self._arrivals), time.monotonic() + settings.queue_timeout)
        self._insert(entry)
        return generation

    def _insert(self, entry: _Entry) -> None:
        insort(self._queue, entry, key=lambda queued: queued.rank)

    def dispatch_soon(self) -> None:
        if self._queue and not self._dispatch_pending:
            self._dispatch_pending = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_pending = False
        self._queue = [e for e in self._queue if not e.generation.done and not e.generation.try_start()]

    async def sweep(self) -> None:
        """Fails the jobs that have waited too long."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            now = time.monotonic()
            for entry in self._queue:
                generation = entry.generation
                orphaned = not generation.model.decoders
                given_up = orphaned and now > generation.model.last_served + self._settings.recovery_timeout
                if generation.done or not (given_up or now > entry.deadline):
                    continue
                if orphaned or generation.job.recovered:
                    generation.fail(ApiError(503, "No worker came to take the request; try again.", code="no_workers"))
                else:
                    generation.fail(ApiError(429, "Every worker stayed busy; try again later.", code="queue_timeout"))
            self.dispatch_soon()
