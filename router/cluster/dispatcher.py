"""Offers the jobs that no worker has taken yet, in the order of `fair_queue.py`. While they wait they hold nothing."""

import asyncio
import time
from collections import Counter, defaultdict
from itertools import count

from baton.protocol.hashing import BlockHashes
from baton.protocol.jobs import Job
from baton.protocol.workers import Fingerprint
from baton.router.cluster.fair_queue import FairQueue
from baton.router.cluster.generation import Consumer, Generation, Rank
from baton.router.cluster.media_task import Errands
from baton.router.cluster.placement import PlacementRequest
from baton.router.cluster.version_pin import WeightVersionPin, weights_changed
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.cluster.worker_registry import ServedModel
from baton.router.errors import ApiError, no_worker_came, queue_full, stayed_busy
from baton.router.settings import RouterSettings

SWEEP_SECONDS = 0.1
LOOK_AHEAD = 32
"""How many of a tenant's jobs for a model may be passed over in one turn. It keeps a long queue cheap."""
PREEMPT_SECONDS = 0.2
"""How long a job waits for room before a tenant that has more than its share must give some up."""


class Dispatcher:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self.errands = Errands(settings)
        self.run_task, self.check_room = self.errands.run, self.errands.check_room
        self.fail_unpromised_tasks = self.errands.give_up
        self._queue = FairQueue()
        self._arrivals = count()
        self._dispatch_pending = False
        self.max_failures = settings.max_failures
        self.recoveries = self.moves = self.preemptions = 0

    def __len__(self) -> int:
        return sum(1 for _ in self._queue)

    @property
    def waiting(self) -> int:
        """Media tasks too."""
        return len(self) + self.errands.waiting

    def backlogs(self) -> Counter[ServedModel]:
        return Counter(generation.model for generation in self._queue)

    def needs(self, worker: WorkerHandle) -> bool:
        """Whether a request that has begun on its weights still has a job here."""
        editions = (generation.version_pin for generation in self._queue)
        return any(version_pin.is_fixed and worker in version_pin.candidates() for version_pin in editions)

    def submit(
        self,
        model: ServedModel,
        version_pin: WeightVersionPin,
        jobs: list[tuple[Job, Consumer]],
        priorities: tuple[int, int],
        affinity: str | None,
    ) -> list[Generation]:
        """`priorities` are the tenant's among tenants, and the request's within its tenant."""
        local_tokens = self._settings.local_prefill_tokens if self._settings.split == "auto" else 0
        arrival = next(self._arrivals)
        hashes: defaultdict[int, dict[tuple[Fingerprint, str], BlockHashes]] = defaultdict(dict)
        generations = [
            Generation(
                model,
                version_pin,
                PlacementRequest(job, local_tokens, affinity, hashes[index - job.sampling.choice]),
                Rank(*priorities, arrival, index),
                consumer,
                self,
            )
            for index, (job, consumer) in enumerate(jobs)
        ]
        for index, generation in enumerate(generations):
            if choice := generation.job.sampling.choice:
                generation.leader = generations[index - choice]
            generation.waiting_since = time.monotonic()
            self._queue.add(generation)
        self._dispatch()
        for generation in self._queue.beyond(self._settings.max_queue_size):
            generation.fail(queue_full())
        return generations

    def put_back(self, generation: Generation, after_failure: bool) -> None:
        if after_failure:
            self.recoveries += 1
        if after_failure or generation.job.generated:
            generation.waiting_since = time.monotonic()
        self._queue.add(generation)
        self.dispatch_soon()

    def began(self, generation: Generation) -> None:
        self._queue.began(generation)

    def ended(self, generation: Generation) -> None:
        self._queue.ended(generation)

    def workers_changed(self) -> None:
        self.dispatch_soon()
        self.errands.workers_changed()

    def dispatch_soon(self) -> None:
        if self._queue and not self._dispatch_pending:
            self._dispatch_pending = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_pending = False
        passed_over: Counter[tuple[str, ServedModel, bool, bool]] = Counter()
        now = time.monotonic()

        def try_start(generation: Generation) -> bool:
            # New requests may be waiting for new weights, which in turn wait for the requests that have begun.
            kind = (
                generation.job.tenant,
                generation.model,
                generation.version_pin.has_tokens,
                bool(generation.job.mm_items),
            )
            if passed_over.get(kind, 0) >= LOOK_AHEAD or generation.follows:
                return False
            if not (has_started := generation.try_start(now)):
                passed_over[kind] += 1
            return has_started

        self._queue.offer(try_start)

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._sweep(time.monotonic())

    def _sweep(self, now: float) -> None:
        for generation in self._queue:
            if error := self._overdue(generation, now):
                generation.fail(error)
        self._dispatch()
        for generation in self._queue.in_the_way(lambda waiting: now - waiting.waiting_since > PREEMPT_SECONDS):
            self.preemptions += 1
            generation.preempt()

    def _overdue(self, generation: Generation, now: float) -> ApiError | None:
        settings, model, waited = self._settings, generation.model, now - generation.waiting_since
        if error := generation.version_pin.impasse():
            return error
        if generation.version_pin.has_tokens and waited > settings.recovery_timeout and model.decoders:
            weights = {worker.info.fingerprint.weights for worker in model.workers if worker.info.role == "decode"}
            if generation.version_pin.weights not in weights:
                return weights_changed()
        if generation.job.recovered:
            unserved = waited > settings.recovery_timeout
        else:
            unserved = not model.decoders and now - model.last_served > settings.recovery_timeout
            # The later jobs of a request that is under way may be waiting for its own earlier ones.
            if not unserved and waited > settings.queue_timeout and not generation.consumer.has_begun:
                return stayed_busy()
        return no_worker_came() if unserved else None
