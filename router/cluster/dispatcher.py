"""The queue of jobs that no worker has taken yet. While they wait here they hold nothing.

Recovered jobs go first; then the lowest `priority`; then the earliest.
"""

import asyncio
import time
from bisect import insort
from collections import Counter, defaultdict
from itertools import count

from protocol.hashing import BlockHashes
from protocol.jobs import Job
from protocol.workers import Fingerprint
from router.cluster.edition import Edition, weights_changed
from router.cluster.errands import Errands
from router.cluster.fleet import ServedModel
from router.cluster.generation import Consumer, Generation
from router.cluster.link import Link
from router.cluster.placement import Demand
from router.errors import ApiError, no_worker_came, queue_full, stayed_busy
from router.settings import RouterSettings

SWEEP_SECONDS = 0.1
LOOK_AHEAD = 32
"""How many of a model's jobs may be passed over in one turn. It keeps a long queue cheap."""


class Dispatcher:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self.errands = Errands(settings)
        self._queue: list[Generation] = []
        self._arrivals = count()
        self._dispatch_pending = False
        self.max_failures = settings.max_failures
        self.recoveries = self.moves = 0

    def __len__(self) -> int:
        return sum(not generation.done for generation in self._queue)

    @property
    def waiting(self) -> int:
        """Media tasks too."""
        return len(self) + self.errands.waiting

    def backlogs(self) -> Counter[ServedModel]:
        return Counter(generation.model for generation in self._queue if not generation.done)

    def needs(self, link: Link) -> bool:
        """Whether a request that has begun on its weights still has a job here."""
        editions = (generation.edition for generation in self._queue if not generation.done)
        return any(edition.is_fixed and link in edition.candidates() for edition in editions)

    def submit(
        self,
        model: ServedModel,
        edition: Edition,
        jobs: list[tuple[Job, Consumer]],
        priority: int,
        affinity: str | None,
    ) -> list[Generation]:
        local_tokens = self._settings.local_prefill_tokens if self._settings.split == "auto" else 0
        arrival = next(self._arrivals)
        hashes: defaultdict[int, dict[tuple[Fingerprint, str], BlockHashes]] = defaultdict(dict)
        generations = [
            Generation(
                model,
                edition,
                Demand(job, local_tokens, affinity, hashes[index - job.sampling.choice]),
                (priority, arrival, index),
                consumer,
                self,
            )
            for index, (job, consumer) in enumerate(jobs)
        ]
        for index, generation in enumerate(generations):
            if choice := generation.job.sampling.choice:
                generation.leader = generations[index - choice]
            generation.waiting_since = time.monotonic()
            self._insert(generation)
        self._dispatch()
        self._shed()
        return generations

    def put_back(self, generation: Generation, after_failure: bool) -> None:
        if after_failure:
            self.recoveries += 1
        if after_failure or generation.job.generated:
            generation.waiting_since = time.monotonic()
        self._insert(generation)
        self.dispatch_soon()

    def _insert(self, generation: Generation) -> None:
        insort(self._queue, generation, key=lambda queued: (not queued.job.recovered, queued.rank))

    def _shed(self) -> None:
        """An overfull queue refuses from its end: the newcomer, unless that has a better priority than others.

        A request counts once, for as long as its first job waits.
        """
        if len(self._queue) <= self._settings.max_queue_size:
            return
        counted = [generation for generation in self._queue if generation.rank[-1] == 0]
        excess = len(counted) - self._settings.max_queue_size
        for generation in reversed(counted):
            if excess <= 0:
                return
            if not generation.job.recovered and not generation.consumer.has_begun:
                excess -= 1
                generation.fail(queue_full())

    def dispatch_soon(self) -> None:
        if self._queue and not self._dispatch_pending:
            self._dispatch_pending = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_pending = False
        passed_over: dict[tuple[ServedModel, bool, bool], int] = {}
        now, left = time.monotonic(), []
        for generation in self._queue:
            if generation.done:
                continue
            # New requests may be waiting for new weights, which in turn wait for the requests that have begun.
            kind = generation.model, generation.edition.has_tokens, bool(generation.job.pictures)
            passed = passed_over.get(kind, 0)
            if passed < LOOK_AHEAD and not generation.follows:
                if generation.try_start(now):
                    continue
                passed_over[kind] = passed + 1
            left.append(generation)
        self._queue = left

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            now = time.monotonic()
            for generation in self._queue:
                if not generation.done and (error := self._overdue(generation, now)):
                    generation.fail(error)
            self.dispatch_soon()

    def _overdue(self, generation: Generation, now: float) -> ApiError | None:
        settings, model, waited = self._settings, generation.model, now - generation.waiting_since
        if error := generation.edition.impasse():
            return error
        if generation.edition.has_tokens and waited > settings.recovery_timeout and model.decoders:
            weights = {link.info.fingerprint.weights for link in model.links if link.info.role == "decode"}
            if generation.edition.weights not in weights:
                return weights_changed()
        if generation.job.recovered:
            unserved = waited > settings.recovery_timeout
        else:
            unserved = not model.decoders and now - model.last_served > settings.recovery_timeout
            # The later jobs of a request that is under way may be waiting for its own earlier ones.
            if not unserved and waited > settings.queue_timeout and not generation.consumer.has_begun:
                return stayed_busy()
        return no_worker_came() if unserved else None
