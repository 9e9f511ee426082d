"""One choice of one request, through as many attempts as it takes.

An attempt is offered to a decode worker, then (if that gives a ticket) to a prefill worker. The
router listens to one attempt at a time and takes each position once. On `Busy` or any failure it
cancels both sides and queues again, with the tokens that it has taken.
"""

import logging
import secrets
from collections.abc import Callable
from typing import Protocol

from msgspec import structs

from protocol.jobs import Job, Token
from protocol.messages import Accepted, Busy, Decode, Event, Failed, Prefill
from router.cluster.fleet import ServedModel
from router.cluster.link import Link
from router.cluster.placement import place
from router.errors import ApiError

log = logging.getLogger(__name__)

MOST_FAILURES = 4
"""In a row with no new token. A request that kills workers must not be able to kill them all."""


class Consumer(Protocol):
    def admitted(self, decode_worker: str, prefill_worker: str | None) -> None: ...

    def token(self, token: Token) -> None: ...

    def failed(self, error: ApiError) -> None: ...


class Generation:
    def __init__(
        self,
        model: ServedModel,
        job: Job,
        local_tokens: int,
        consumer: Consumer,
        requeue: Callable[["Generation"], None],
    ) -> None:
        self.model = model
        self.job = job
        self.done = False
        self._local_tokens: int | None = local_tokens
        self._consumer = consumer
        self._requeue = requeue
        self._generated = list(job.generated)
        self._weights: str | None = None
        self._failures = 0
        self._decode: Link | None = None
        self._prefill: Link | None = None

    def try_start(self) -> bool:
        """Begins an attempt if there are workers for one."""
        links = [link for link in self.model.links if self._weights in (None, link.info.fingerprint.weights)]
        if (route := place(self.job, links, self._local_tokens)) is None:
            return False
        self.job = structs.replace(self.job, id=secrets.token_hex(8))
        self._decode, self._prefill = route
        for link in filter(None, route):
            link.expect(self.job.id, self)
        route.decode.offer(Decode(self.job, self._local_tokens if route.prefill else None))
        return True

    def on_event(self, link: Link, event: Event) -> None:
        match event:
            case Token():
                self._take(link, event)
            case Accepted():
                self._accepted(link, event)
            case Busy():
                self._retry()
            case Failed():
                self._local_tokens = None  # the pair may be cut off from each other, so do without a transfer
                self._recover(link, f"dropped it: {event.reason}")

    def on_lost(self, link: Link) -> None:
        self._recover(link, "was lost")

    def _accepted(self, link: Link, answer: Accepted) -> None:
        assert self._decode
        if link is self._decode and self._prefill:
            if answer.ticket:
                self._prefill.offer(Prefill(self.job, answer.ticket))
                return
            self._release_prefill()
        self._admitted()

    def _admitted(self) -> None:
        assert self._decode
        self._consumer.admitted(self._decode.info.id, self._prefill.info.id if self._prefill else None)

    def _release_prefill(self) -> None:
        if self._prefill:
            self._prefill.forget(self.job.id)
            self._prefill = None

    def _take(self, link: Link, token: Token) -> None:
        if link is self._decode and self._prefill:
            # The KV has arrived, so nothing that happens to the prefill worker matters any more.
            self._admitted()
            self._release_prefill()
        if token.position != len(self._generated):
            return
        self._generated.append(token.sample.token_id)
        self._weights, self._failures = link.info.fingerprint.weights, 0
        if token.finish:
            link.forget(self.job.id)
            self.cancel()
        self._consumer.token(token)

    def _recover(self, link: Link, what_happened: str) -> None:
        self._failures += 1
        story = f"{link.info.role} worker {link.info.id} {what_happened}"
        if self._failures >= MOST_FAILURES:
            message = f"The request failed {self._failures} times in a row; the last time, {story}."
            self.fail(ApiError(503, message, code="worker_failed"))
            return
        log.info("job %s goes on from token %d: %s", self.job.id, len(self._generated), story)
        self.job = structs.replace(self.job, generated=list(self._generated), recovered=True)
        self._retry()

    def _retry(self) -> None:
        self._end_attempt()
        self._requeue(self)

    def _end_attempt(self) -> None:
        for link in filter(None, (self._decode, self._prefill)):
            link.cancel(self.job.id)
        self._decode = self._prefill = None

    def fail(self, error: ApiError) -> None:
        self.cancel()
        self._consumer.failed(error)

    def cancel(self) -> None:
        self.done = True
        self._end_attempt()
