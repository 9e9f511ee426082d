"""Offers waiting jobs and media tasks to workers, in the order of `fair_queue.py`. While they wait they hold nothing.

One loop serves both kinds. Each model and each media pool has a `FairQueue` of its own, so a busy one delays no other
work and has `--max-queue-size` to itself. The jobs of batches queue apart, and are offered only while no others wait.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from typing import Any, NamedTuple

from baton.protocol.hashing import BlockHashes
from baton.protocol.jobs import Job
from baton.protocol.media import TaskInput, TaskResult, is_quick
from baton.protocol.workers import Fingerprint
from baton.router.cluster.fair_queue import FairQueue, Rank
from baton.router.cluster.generation import Consumer, Generation
from baton.router.cluster.media_task import ListWorkers, MediaTask, TaskObserver, TaskRequest
from baton.router.cluster.placement import PlacementRequest
from baton.router.cluster.preemption import PREEMPT_SECONDS, jobs_to_preempt
from baton.router.cluster.version_pin import WeightVersionPin
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.cluster.worker_registry import ServedModel
from baton.router.errors import ApiError, queue_full, shutting_down
from baton.router.settings import RouterSettings
from baton.runtime.isolation.tenants import TENANT

SWEEP_SECONDS = 0.1


class Standing(NamedTuple):
    """What decides a request's place in its queue."""

    tenant_priority: int
    priority: int
    """Its priority among its own tenant's requests."""
    weight: float


class Dispatcher:
    def __init__(self, settings: RouterSettings) -> None:
        self.settings = settings
        self.recoveries = self.moves = self.preemptions = 0
        self._jobs: defaultdict[str, FairQueue[Generation]] = defaultdict(FairQueue)
        self._batch_jobs: defaultdict[str, FairQueue[Generation]] = defaultdict(FairQueue)
        """These two have a queue for each model's name."""
        self._tasks: defaultdict[tuple[str, bool], FairQueue[MediaTask]] = defaultdict(FairQueue)
        """A key is a pool's queue name and `is_quick`. Quick tasks do not need the model, so they queue apart."""
        self._unpromised_tasks: set[MediaTask] = set()
        self._arrivals = count()
        self._dispatch_pending = False

    @property
    def num_waiting_jobs(self) -> int:
        """The number of language jobs that wait, apart from those of batches."""
        return sum(queue.count() for queue in self._jobs.values())

    @property
    def num_waiting(self) -> int:
        """The number of language jobs and media tasks that wait, apart from those of batches."""
        return self.num_waiting_jobs + sum(queue.count() for queue in self._tasks.values())

    def _waiting_jobs(self) -> Iterator[Generation]:
        return chain.from_iterable(self._jobs.values())

    def backlogs(self) -> Counter[ServedModel]:
        return Counter(generation.model for generation in self._waiting_jobs())

    def needs(self, worker: WorkerHandle) -> bool:
        """Whether a waiting job belongs to a request that has begun on this worker's current weights."""
        pins = (generation.version_pin for generation in self._waiting_jobs())
        return any(pin.is_fixed and worker in pin.candidates() for pin in pins)

    def submit(
        self,
        model: ServedModel,
        version_pin: WeightVersionPin,
        jobs: list[tuple[Job, Consumer]],
        standing: Standing,
        affinity: str | None,
    ) -> list[Generation]:
        """Queues the jobs of one request."""
        is_batch = jobs[0][0].is_batch
        queue = (self._batch_jobs if is_batch else self._jobs)[model.name]
        arrival, has_backlog = next(self._arrivals), bool(queue)
        hashes: defaultdict[int, dict[tuple[Fingerprint, str, bool], BlockHashes]] = defaultdict(dict)
        generations = [
            Generation(
                model,
                version_pin,
                PlacementRequest(job, self.settings.local_tokens, affinity, hashes[index - job.sampling.choice]),
                Rank(standing.tenant_priority, standing.priority, arrival, index, job.sampling.choice),
                standing.weight,
                consumer,
                queue,
                self,
            )
            for index, (job, consumer) in enumerate(jobs)
        ]
        for index, generation in enumerate(generations):
            if choice := generation.job.sampling.choice:
                generation.leader = generations[index - choice]
            queue.add(generation)
        if len(queue.tenants) > 1 and queue.tenants[generations[0].tenant].waiting[0] is generations[0]:
            # It is first in its tenant's line, and need not wait for a sweep if others fill the workers.
            asyncio.get_running_loop().call_later(1.1 * PREEMPT_SECONDS, self._preempt_for_shares, queue)
        if is_batch or (has_backlog and not queue.excess(self.settings.max_queue_size)):
            self.schedule_dispatch()  # A pass walks the whole queue, so the requests of a burst share one.
            return generations
        self._dispatch([queue])
        for _ in range(queue.excess(self.settings.max_queue_size)):
            if not (victim := queue.next_to_shed()):
                break
            victim.fail(queue_full())
        return generations

    async def run_task(
        self,
        queue: str,
        workers: ListWorkers,
        work: TaskInput,
        param: str | None = None,
        *,
        affinity: str | None = None,
        is_promised: bool = False,
        no_worker_timeout: float | None = None,
        on_progress: Callable[[float], None] = lambda _: None,
        observer: TaskObserver | None = None,
    ) -> TaskResult:
        """Runs a media task on one of `workers`. A tenant's tasks in the queue of that name start in order.

        All tasks of one queue must have the same workers. `param` is the request field that a 400 names if the worker
        finds the input invalid. `TaskRequest` describes the other arguments.
        """
        if not (is_promised or is_quick(work)):
            self.check_room(queue, workers)
        timeout = self.settings.recovery_timeout if no_worker_timeout is None else no_worker_timeout
        request = TaskRequest(work, workers, affinity, is_promised, timeout, on_progress, observer)
        tasks = self._tasks[queue, is_quick(work)]
        task = MediaTask(request, Rank(0, 0, next(self._arrivals), 0), tasks, self.settings, self.requeued)
        if not is_promised:
            self._unpromised_tasks.add(task)
        tasks.add(task)
        try:
            self._dispatch([tasks])
            outcome = await task.outcome
        finally:
            self._unpromised_tasks.discard(task)
            task.end_attempt()
        if isinstance(outcome, ApiError):
            raise outcome
        if outcome.refusal:
            raise ApiError(400, outcome.refusal, param=outcome.param or param, code="invalid_media")
        return outcome

    def check_room(self, queue: str, workers: ListWorkers) -> None:
        """Makes room in a media pool's queue for one more task of the current tenant, or raises a 429."""
        tasks, quick_tasks = self._tasks[queue, False], self._tasks[queue, True]
        free = sum(worker.takes_jobs and worker.room > 0 for worker in workers())
        if tasks.count() + quick_tasks.count() < self.settings.max_queue_size + free:
            return
        if not (victim := tasks.next_to_shed(TENANT.get()) or quick_tasks.next_to_shed(TENANT.get())):
            raise queue_full()
        victim.fail(queue_full())

    def fail_unpromised_tasks(self) -> None:
        """Fails the media tasks that a connection waits for, when the router runs out of time to drain."""
        for task in self._unpromised_tasks:
            task.fail(shutting_down())

    def requeued(self, after_failure: bool) -> None:
        """Is called when a job or a task has gone back to its queue."""
        if after_failure:
            self.recoveries += 1
        self.schedule_dispatch()

    def schedule_dispatch(self) -> None:
        """Schedules one dispatch pass for all the changes in this turn of the event loop."""
        if not self._dispatch_pending and any(self._all_queues()):
            self._dispatch_pending = True
            asyncio.get_running_loop().call_soon(self._dispatch_after_change)

    def _dispatch_after_change(self) -> None:
        """Skips the media pools that are full. This runs after every engine step, so it must not walk their queues."""
        self._dispatch_pending = False
        heads = ((tasks, next(iter(tasks), None)) for tasks in self._tasks.values())
        self._dispatch(tasks for tasks, head in heads if head and head.pool_has_room)
        self._dispatch_jobs()

    def _all_queues(self) -> list[FairQueue[Any]]:
        return [*self._jobs.values(), *self._batch_jobs.values(), *self._tasks.values()]

    def _dispatch_jobs(self) -> None:
        self._dispatch(self._jobs.values())
        self._dispatch(queue for name, queue in self._batch_jobs.items() if not self._jobs.get(name))

    def _dispatch(self, queues: Iterable[FairQueue[Any]]) -> None:
        now = time.monotonic()
        for queue in queues:
            queue.offer(lambda entry: entry.try_start(now))

    async def sweep(self) -> None:
        """Handles what depends on time alone: timeouts, the end of a back-off, and preemption."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            now = time.monotonic()
            for queue in self._all_queues():
                for entry in queue:
                    if error := entry.check_timeouts(now):
                        entry.fail(error)
            self._dispatch(self._tasks.values())
            self._dispatch_jobs()
            for queue in (*self._jobs.values(), *self._batch_jobs.values()):
                self._preempt_for_shares(queue)

    def _preempt_for_shares(self, queue: FairQueue[Generation]) -> None:
        for generation in jobs_to_preempt(queue, time.monotonic()):
            self.preemptions += 1
            generation.preempt()
