"""One choice of one request, through as many attempts as it takes.

An attempt is offered to a decode worker, then (if that gives a ticket) to a prefill worker. The
router listens to one attempt at a time and takes each position once. On `Busy` or any failure it
cancels both sides and queues again, with the tokens that it has taken. Moving off a draining worker
is a new attempt too, in which that worker plays the prefill worker's part from its prefix cache.
"""

import asyncio
import logging
import secrets
import time
from typing import NamedTuple, Protocol

from msgspec import structs

from baton.protocol.failures import NOT_FINITE
from baton.protocol.jobs import Sample, Token
from baton.protocol.messages import (
    SANDBOX_FAILED,
    TICKET_GONE,
    Accepted,
    BeamResults,
    Busy,
    Decode,
    EmbeddingsNeeded,
    Event,
    Failed,
    Prefill,
    PromptLogprobs,
)
from baton.router.cluster.encoder_dispatch import supply_embeddings
from baton.router.cluster.media_task import Errands
from baton.router.cluster.placement import PlacementRequest, Route, migration_target, place
from baton.router.cluster.version_pin import WeightVersionPin
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.cluster.worker_registry import ServedModel
from baton.router.errors import ApiError

log = logging.getLogger(__name__)

BACK_OFF_SECONDS = 0.25
"""Workers often die together, as when their host shuts down. A job must not use up its attempts on them."""
MM_JOBS_PER_ENCODER = 8
"""For a worker that may encode. It does one picture at a time, and the jobs that wait for it hold slots and blocks."""


class Rank(NamedTuple):
    """A job's place in the queue. Lower goes first."""

    of_tenant: int
    priority: int
    arrival: int
    number: int
    """Among the jobs of its request."""


class Consumer(Protocol):
    @property
    def has_begun(self) -> bool:
        """Whether the client may already have been told that its request is under way."""

    @property
    def request_id(self) -> str: ...

    def accepted(self, worker: WorkerHandle, job_id: str) -> None:
        """For each worker of each attempt."""

    def admitted(self, decode_worker: str, prefill_worker: str | None) -> None: ...

    def scored(self, prompt_scores: list[Sample]) -> None:
        """Before the first token, if the job asks for them."""

    def token(self, token: Token) -> None: ...

    def searched(self, answers: list[list[Sample]], cached_tokens: int) -> None:
        """In place of tokens, for a beam search."""

    def failed(self, error: ApiError) -> None: ...


class Queue(Protocol):
    max_failures: int
    moves: int
    errands: Errands

    def put_back(self, generation: "Generation", after_failure: bool) -> None: ...

    def began(self, generation: "Generation") -> None: ...

    def ended(self, generation: "Generation") -> None:
        """For each attempt."""


class Generation:
    def __init__(
        self,
        model: ServedModel,
        version_pin: WeightVersionPin,
        demand: PlacementRequest,
        rank: Rank,
        consumer: Consumer,
        queue: Queue,
    ) -> None:
        self.version_pin = version_pin
        self.model = model
        self.job = demand.job
        self.rank = rank
        self.consumer = consumer
        self.done = False
        self.waiting_since = 0.0
        self.lacks_room = False
        """Whether only that kept it from starting, the last time that it tried."""
        self.leader: Generation | None = None
        """An earlier choice of the same prompt. This one waits until that has brought the prompt into a cache."""
        self._prompt_is_cached = False
        self._demand = demand
        self._local_tokens = demand.local_tokens
        self._queue = queue
        self._generated = list(self.job.generated)
        self._failures = self._cached_tokens = 0
        self._scores: list[Sample] = []
        self._early: list[tuple[WorkerHandle, Token]] = []
        self._handed_over_at = self.transfer_seconds = 0.0
        self._decode: WorkerHandle | None = None
        self._prefill: WorkerHandle | None = None
        self._is_moving = self._was_preempted = False
        self._supplies: list[asyncio.Task[None]] = []

    @property
    def follows(self) -> bool:
        return self.leader is not None and not (self.leader.done or self.leader._prompt_is_cached)

    @property
    def _encoders_are_full(self) -> bool:
        return len(self.model.awaiting_encoder) >= MM_JOBS_PER_ENCODER * len(self.model.encoders or self.model.workers)

    @property
    def decode_worker(self) -> WorkerHandle | None:
        return self._decode

    def possible_workers(self) -> list[WorkerHandle]:
        """Those that could take it if they had room."""
        return [worker for worker in self.version_pin.candidates() if worker.takes_jobs and self._demand.fits(worker)]

    def try_start(self, now: float) -> bool:
        """Begins an attempt if there are workers for one."""
        self.lacks_room = False
        if now - self.waiting_since < BACK_OFF_SECONDS * max(0, self._failures - 1) ** 2:
            return False
        if self.job.mm_items and not self.job.recovered and self._encoders_are_full:
            return False
        workers, demand = self.version_pin.candidates(), self._demand
        if demand.job.adapter != self.version_pin.adapter:
            demand.job = structs.replace(demand.job, adapter=self.version_pin.adapter)
        if route := place(self._demand, workers, now - self.waiting_since):
            self._begin(route, self._demand.local_tokens)
        self.lacks_room = route is None
        return route is not None

    def _begin(self, route: Route[WorkerHandle], local_tokens: int | None, is_moving: bool = False) -> None:
        self._decode, self._prefill = decode, prefill = route
        self.version_pin.begin(decode)
        self._queue.began(self)
        self.job = structs.replace(self._demand.job, id=secrets.token_hex(8), weights=self.version_pin.weights)
        self._is_moving = is_moving
        if self.job.mm_items:
            self.model.awaiting_encoder.add(self)
        decode.expect(self.job, self, 0 if prefill else self._demand.uncached(decode))
        if prefill:
            prefill.expect(self.job, self, self._demand.uncached(prefill))
        decode.offer(Decode(self.job, local_tokens if prefill else None, is_moving))

    def on_event(self, worker: WorkerHandle, event: Event) -> None:
        match event:
            case Token() if self.job.sampling.scores_prompt:
                self._early.append((worker, event))  # the decode worker's tokens can overtake the other's scores
                self._finish_scoring()
            case Token():
                self._take(worker, event)
            case PromptLogprobs():
                self._scores[event.start :] = event.samples
                self._finish_scoring()
            case EmbeddingsNeeded():
                supplying = supply_embeddings(
                    self._queue.errands, self.model, worker, self.job.mm_items[event.index], event
                )
                self._supplies.append(asyncio.create_task(supplying))
            case BeamResults():
                worker.forget(self.job.id)
                self.version_pin.has_tokens = True
                self.cancel()
                self.consumer.searched(event.answers, self._cached_tokens)
            case Failed() if event.reason == NOT_FINITE:
                advice = "check its weights and adapter, or serve it with a wider --dtype and --kv-cache-dtype"
                self.fail(ApiError(500, f"The request failed, because {NOT_FINITE}; {advice}.", code="not_finite"))
            case Failed(own_fault=True):
                self.fail(ApiError(400, f"The request failed, because {event.reason}.", code="generation_failed"))
            case Accepted():
                self._accepted(worker, event)
            case Busy(is_late=True):
                self.preempt()
            case Busy() if worker is self._decode and self._is_moving and (old := self._prefill):
                self._end_attempt()
                self._begin(Route(old, None), None)
            case Busy():
                if self._generated:
                    self._checkpoint(self._demand.local_tokens, goes_first=not self._was_preempted)
                self._retry(after_failure=False)
            case Failed():
                if (
                    worker is self._prefill
                    and self._decode
                    and not event.reason.startswith((TICKET_GONE, SANDBOX_FAILED))
                ):
                    worker.failed_to_reach(self._decode.info.id)
                # A transfer may be what failed, so the next attempt does without one.
                self._recover(worker, f"dropped it: {event.reason}", None)

    def on_lost(self, worker: WorkerHandle) -> None:
        self._recover(worker, "was lost", self._local_tokens)

    def _accepted(self, worker: WorkerHandle, answer: Accepted) -> None:
        self.consumer.accepted(worker, self.job.id)
        if worker is self._decode and self._prefill:
            self._queue.moves += self._is_moving
            if answer.ticket:
                self._prefill.offer(Prefill(self.job, answer.ticket))
                return
            self._release_prefill()
        self._admitted()

    def _admitted(self) -> None:
        assert self._decode
        prefill = self._prefill.info.id if self._prefill and not self._is_moving else None
        self.consumer.admitted(self._decode.info.id, prefill)

    def _release_prefill(self) -> None:
        if self._prefill:
            self._prefill.forget(self.job.id)
            self._prefill = None

    def _finish_scoring(self) -> None:
        if len(self._scores) < len(self.job.prompt) - 1:
            return
        self.consumer.scored(self._scores)
        self.version_pin.has_tokens = True
        self.job = structs.replace(self.job, sampling=self.job.sampling.without_prompt_scores())
        self._demand = PlacementRequest(self.job, self._demand.local_tokens, self._demand.affinity)
        early, self._early, attempt = self._early, [], self.job.id
        for worker, token in early:
            if self.job.id == attempt and not self.done:
                self._take(worker, token)

    def _take(self, worker: WorkerHandle, token: Token) -> None:
        self._prompt_is_cached |= worker is self._decode
        self.model.awaiting_encoder.discard(self)
        if worker is self._prefill:
            self._handed_over_at = time.monotonic()
        elif worker is self._decode and self._prefill:
            self.transfer_seconds += time.monotonic() - self._handed_over_at if self._handed_over_at else 0.0
            # The KV has arrived, so nothing that happens to the prefill worker matters any more.
            self._admitted()
            self._release_prefill()
        self._cached_tokens = token.cached_tokens
        if token.position != len(self._generated) or self.job.sampling.beams:
            return
        self._generated.append(token.sample.token_id)
        self.version_pin.has_tokens, self._failures = True, 0
        if token.finish:
            worker.forget(self.job.id)
            self.cancel()
        self.consumer.token(token)
        if worker is self._decode and worker.load.state == "draining":
            self._move_from(worker)

    def _move_from(self, old: WorkerHandle) -> None:
        length = len(self.job.prompt) + len(self._generated)
        if new := migration_target(self._demand, length, self.version_pin.candidates(), old):
            self._end_attempt()
            self._checkpoint(self._local_tokens)
            self._begin(Route(new, old), local_tokens=0, is_moving=True)

    def _recover(self, worker: WorkerHandle, what_happened: str, local_tokens: int | None) -> None:
        self._failures += 1
        story = f"{worker.info.role} worker {worker.info.id} {what_happened}"
        if self._failures >= self._queue.max_failures:  # a request that kills workers must not kill them all
            message = f"The request failed {self._failures} times in a row; the last time, {story}."
            self.fail(ApiError(503, message, code="worker_failed"))
            return
        about = {"fields": {"request_id": self.consumer.request_id}}
        log.info("job %s goes on from token %d: %s", self.job.id, len(self._generated), story, extra=about)
        self._checkpoint(local_tokens)
        self._retry(after_failure=True)

    def preempt(self) -> None:
        """Gives up its place on the workers, and waits its turn to go on from the same token."""
        self._was_preempted = True
        self._checkpoint(self._local_tokens, goes_first=False)
        self._retry(after_failure=False)

    def _checkpoint(self, local_tokens: int | None, goes_first: bool = True) -> None:
        """The next attempt goes on from the tokens taken so far."""
        self.job = structs.replace(self.job, generated=list(self._generated), recovered=goes_first)
        self._demand = PlacementRequest(self.job, local_tokens, self._demand.affinity)

    def _retry(self, after_failure: bool) -> None:
        self._end_attempt()
        self._queue.put_back(self, after_failure)

    def _end_attempt(self) -> None:
        self.model.awaiting_encoder.discard(self)
        while self._supplies:
            self._supplies.pop().cancel()
        if self._decode:
            self.version_pin.end()
            self._queue.ended(self)
        for worker in filter(None, (self._decode, self._prefill)):
            worker.cancel(self.job.id)
        self._decode = self._prefill = None
        self._scores, self._early, self._handed_over_at = [], [], 0.0

    def fail(self, error: ApiError) -> None:
        self.cancel()
        self.consumer.failed(error)

    def cancel(self) -> None:
        self.done = True
        self._end_attempt()
