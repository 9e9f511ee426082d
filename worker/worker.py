"""A worker: the engine loop, and the life of each job from its offer to its end.

The event loop owns all state. Only the arithmetic of a step runs on another thread, so offers,
cancels, transfers and heartbeats are answered during a step and nothing needs a lock.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from engine.engine import Engine
from engine.scheduler import Chunk
from engine.sequence import Sequence
from kv_transfer.zeromq import ZmqTransport
from protocol.jobs import Sample, Token
from protocol.messages import Accepted, Cancel, Decode, Failed, FetchTextAssets, Prefill, TextAssetsReply, ToWorker
from protocol.workers import Load, Totals
from worker.receiving import Receiving
from worker.role import MOST_OFFERS, Role
from worker.sending import Sending
from worker.sessions import Session, Sessions
from worker.settings import WorkerSettings

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self, worker_id: str, engine: Engine, settings: WorkerSettings, make_role: Callable[["Worker"], Role]
    ) -> None:
        self.id = worker_id
        self.engine = engine
        self.scheduler = engine.scheduler
        self._totals = Totals()
        self._owners: dict[Sequence, Session] = {}
        self._work = asyncio.Event()
        self.receiving = Receiving(engine, self._totals, settings.ticket_timeout, self._arrived, self._fail)
        self.transport = ZmqTransport("127.0.0.1", self.receiving.take)
        self.sending = Sending(engine, self._totals, self.transport, self._end, self._fail)
        self.sessions = Sessions(worker_id, "127.0.0.1", self._handle, self._abandon, self.load)
        self.role = make_role(self)

    async def run(self) -> None:
        compute = ThreadPoolExecutor(1, "compute")
        try:
            await asyncio.gather(self._step_forever(compute), self.sessions.beat())
        finally:
            compute.shutdown(wait=False)
            self.sessions.close()
            self.transport.close()

    async def _step_forever(self, compute: ThreadPoolExecutor) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._work.clear()
            chunks = self.scheduler.schedule(self.role.prefill_tokens())
            # Whatever the last step has to report goes out while this one runs.
            self.sessions.flush_soon()
            if not chunks:
                await self._work.wait()
                continue
            started = time.monotonic()
            samples = await loop.run_in_executor(compute, self.engine.run, chunks)
            self._commit(chunks, samples)
            self.role.stepped(chunks, time.monotonic() - started)

    def _commit(self, chunks: list[Chunk], samples: list[Sample]) -> None:
        for sequence, start, end, _ in chunks:
            self._totals.prompt_tokens_computed += max(0, min(end, len(sequence.job.prompt)) - start)
        self._totals.tokens_generated += len(samples)
        for sequence, token in self.scheduler.commit(chunks, samples):
            self._report(sequence, token)
            if not token.finish:
                self.role.produced(sequence, token)

    def _arrived(self, sequence: Sequence, token: Token) -> None:
        """The sender may die before the router hears of this token, so it is repeated from here."""
        self.scheduler.start(sequence)
        self._report(sequence, token)
        self._changed()

    def _report(self, sequence: Sequence, token: Token) -> None:
        self._owners[sequence].events.append(token)
        if token.finish:
            self._end(sequence)

    def _handle(self, session: Session, message: ToWorker) -> None:
        if isinstance(message, Decode | Prefill):
            self._consider(session, message)
        elif isinstance(message, Cancel) and (sequence := session.jobs.get(message.job_id)):
            self._end(sequence)
        elif isinstance(message, FetchTextAssets):
            self.sessions.send(session, TextAssetsReply(self.engine.text))

    def _consider(self, session: Session, offer: Decode | Prefill) -> None:
        job = offer.job
        if job.id in session.jobs:
            return
        if objection := self.engine.objection(job):
            session.events.append(Failed(job.id, objection))
            return
        sequence = Sequence(job, self.engine.fingerprint)
        answer = self.role.admit(sequence, offer)
        session.events.append(answer)
        if isinstance(answer, Accepted):
            session.jobs[job.id], self._owners[sequence] = sequence, session
            self._changed()

    def _fail(self, sequence: Sequence, reason: str) -> None:
        self._owners[sequence].events.append(Failed(sequence.job.id, reason))
        self._end(sequence)

    def _abandon(self, session: Session) -> None:
        for sequence in list(session.jobs.values()):
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        """Every job leaves through here."""
        del self._owners.pop(sequence).jobs[sequence.job.id]
        self.receiving.drop(sequence)
        self.sending.drop(sequence)
        self.scheduler.remove(sequence)
        self._changed()

    def _changed(self) -> None:
        self._work.set()
        self.sessions.flush_soon()

    def load(self) -> Load:
        scheduler = self.scheduler
        self._totals.preemptions = scheduler.preemptions
        return Load(
            room=min(self.role.room(), MOST_OFFERS),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(scheduler.reserved),
            queued_tokens=scheduler.queued_tokens,
            kv_blocks_total=scheduler.pool.num_blocks,
            kv_blocks_held=scheduler.pool.num_held,
            totals=self._totals,
        )
