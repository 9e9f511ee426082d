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

from protocol.failures import NOT_FINITE
from protocol.jobs import Sample, Token
from protocol.messages import (
    SANDBOX_FAILED,
    TICKET_GONE,
    Accepted,
    Beams,
    Busy,
    Decode,
    Event,
    Failed,
    Needs,
    Prefill,
    Scores,
)
from router.cluster.edition import Edition
from router.cluster.encoding import supply
from router.cluster.errands import Errands
from router.cluster.fleet import ServedModel
from router.cluster.link import Link
from router.cluster.placement import Demand, Route, new_home, place
from router.errors import ApiError

log = logging.getLogger(__name__)

BACK_OFF_SECONDS = 0.25
"""Workers often die together, as when their host shuts down. A job must not use up its attempts on them."""
PICTURE_JOBS_EACH = 8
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

    def accepted(self, link: Link, job_id: str) -> None:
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
        edition: Edition,
        demand: Demand,
        rank: Rank,
        consumer: Consumer,
        queue: Queue,
    ) -> None:
        self.edition = edition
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
        self._early: list[tuple[Link, Token]] = []
        self._handed_over_at = self.transfer_seconds = 0.0
        self._decode: Link | None = None
        self._prefill: Link | None = None
        self._is_moving = self._was_preempted = False
        self._supplies: list[asyncio.Task[None]] = []

    @property
    def follows(self) -> bool:
        return self.leader is not None and not (self.leader.done or self.leader._prompt_is_cached)

    @property
    def _encoders_are_full(self) -> bool:
        return len(self.model.being_seen) >= PICTURE_JOBS_EACH * len(self.model.encoders or self.model.links)

    @property
    def decode_worker(self) -> Link | None:
        return self._decode

    def possible_workers(self) -> list[Link]:
        """Those that could take it if they had room."""
        return [link for link in self.edition.candidates() if link.takes_jobs and self._demand.fits(link)]

    def try_start(self, now: float) -> bool:
        """Begins an attempt if there are workers for one."""
        self.lacks_room = False
        if now - self.waiting_since < BACK_OFF_SECONDS * max(0, self._failures - 1) ** 2:
            return False
        if self.job.pictures and not self.job.recovered and self._encoders_are_full:
            return False
        links, demand = self.edition.candidates(), self._demand
        if demand.job.adapter != self.edition.adapter:
            demand.job = structs.replace(demand.job, adapter=self.edition.adapter)
        if route := place(self._demand, links, now - self.waiting_since):
            self._begin(route, self._demand.local_tokens)
        self.lacks_room = route is None
        return route is not None

    def _begin(self, route: Route[Link], local_tokens: int | None, is_moving: bool = False) -> None:
        self._decode, self._prefill = decode, prefill = route
        self.edition.begin(decode)
        self._queue.began(self)
        self.job = structs.replace(self._demand.job, id=secrets.token_hex(8), weights=self.edition.weights)
        self._is_moving = is_moving
        if self.job.pictures:
            self.model.being_seen.add(self)
        decode.expect(self.job, self, 0 if prefill else self._demand.uncached(decode))
        if prefill:
            prefill.expect(self.job, self, self._demand.uncached(prefill))
        decode.offer(Decode(self.job, local_tokens if prefill else None, is_moving))

    def on_event(self, link: Link, event: Event) -> None:
        match event:
            case Token() if self.job.sampling.scores_prompt:
                self._early.append((link, event))  # the decode worker's tokens can overtake the other's scores
                self._finish_scoring()
            case Token():
                self._take(link, event)
            case Scores():
                self._scores[event.start :] = event.samples
                self._finish_scoring()
            case Needs():
                supplying = supply(self._queue.errands, self.model, link, self.job.pictures[event.index], event)
                self._supplies.append(asyncio.create_task(supplying))
            case Beams():
                link.forget(self.job.id)
                self.edition.has_tokens = True
                self.cancel()
                self.consumer.searched(event.answers, self._cached_tokens)
            case Failed() if event.reason == NOT_FINITE:
                advice = "check its weights and adapter, or serve it with a wider --dtype and --kv-cache-dtype"
                self.fail(ApiError(500, f"The request failed, because {NOT_FINITE}; {advice}.", code="not_finite"))
            case Failed(own_fault=True):
                self.fail(ApiError(400, f"The request failed, because {event.reason}.", code="generation_failed"))
            case Accepted():
                self._accepted(link, event)
            case Busy(is_late=True):
                self.preempt()
            case Busy() if link is self._decode and self._is_moving and (old := self._prefill):
                self._end_attempt()
                self._begin(Route(old, None), None)
            case Busy():
                if self._generated:
                    self._checkpoint(self._demand.local_tokens, goes_first=not self._was_preempted)
                self._retry(after_failure=False)
            case Failed():
                if (
                    link is self._prefill
                    and self._decode
                    and not event.reason.startswith((TICKET_GONE, SANDBOX_FAILED))
                ):
                    link.failed_to_reach(self._decode.info.id)
                # A transfer may be what failed, so the next attempt does without one.
                self._recover(link, f"dropped it: {event.reason}", None)

    def on_lost(self, link: Link) -> None:
        self._recover(link, "was lost", self._local_tokens)

    def _accepted(self, link: Link, answer: Accepted) -> None:
        self.consumer.accepted(link, self.job.id)
        if link is self._decode and self._prefill:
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
        self.edition.has_tokens = True
        self.job = structs.replace(self.job, sampling=self.job.sampling.without_prompt_scores())
        self._demand = Demand(self.job, self._demand.local_tokens, self._demand.affinity)
        early, self._early, attempt = self._early, [], self.job.id
        for link, token in early:
            if self.job.id == attempt and not self.done:
                self._take(link, token)

    def _take(self, link: Link, token: Token) -> None:
        self._prompt_is_cached |= link is self._decode
        self.model.being_seen.discard(self)
        if link is self._prefill:
            self._handed_over_at = time.monotonic()
        elif link is self._decode and self._prefill:
            self.transfer_seconds += time.monotonic() - self._handed_over_at if self._handed_over_at else 0.0
            # The KV has arrived, so nothing that happens to the prefill worker matters any more.
            self._admitted()
            self._release_prefill()
        self._cached_tokens = token.cached_tokens
        if token.position != len(self._generated) or self.job.sampling.beams:
            return
        self._generated.append(token.sample.token_id)
        self.edition.has_tokens, self._failures = True, 0
        if token.finish:
            link.forget(self.job.id)
            self.cancel()
        self.consumer.token(token)
        if link is self._decode and link.load.state == "draining":
            self._move_from(link)

    def _move_from(self, old: Link) -> None:
        length = len(self.job.prompt) + len(self._generated)
        if new := new_home(self._demand, length, self.edition.candidates(), old):
            self._end_attempt()
            self._checkpoint(self._local_tokens)
            self._begin(Route(new, old), local_tokens=0, is_moving=True)

    def _recover(self, link: Link, what_happened: str, local_tokens: int | None) -> None:
        self._failures += 1
        story = f"{link.info.role} worker {link.info.id} {what_happened}"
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
        self._demand = Demand(self.job, local_tokens, self._demand.affinity)

    def _retry(self, after_failure: bool) -> None:
        self._end_attempt()
        self._queue.put_back(self, after_failure)

    def _end_attempt(self) -> None:
        self.model.being_seen.discard(self)
        while self._supplies:
            self._supplies.pop().cancel()
        if self._decode:
            self.edition.end()
            self._queue.ended(self)
        for link in filter(None, (self._decode, self._prefill)):
            link.cancel(self.job.id)
        self._decode = self._prefill = None
        self._scores, self._early, self._handed_over_at = [], [], 0.0

    def fail(self, error: ApiError) -> None:
        self.cancel()
        self.consumer.failed(error)

    def cancel(self) -> None:
        self.done = True
        self._end_attempt()
