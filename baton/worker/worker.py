"""A worker: the engine loop, and the life of each job from its offer to its end.

The event loop owns all state. Only the arithmetic of a step and the copies of KV run on other threads,
so offers, cancels, transfers and heartbeats are answered during a step and nothing needs a lock.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

from baton.decode_worker.kv_receiver import KVReceiver
from baton.engine.core.scheduler import Chunk
from baton.engine.core.sequence import Sequence
from baton.engine.engine import MAX_SEGMENT_BYTES, Engine
from baton.engine.executor.overlap import StepResult
from baton.kv_transfer.interface import AckCallback, Payload, Segment, SegmentHandler, Transport
from baton.prefill_worker.encoder_inputs import EncoderInputs
from baton.prefill_worker.kv_sender import KVSender
from baton.protocol.channel import Endpoint, SocketGuard
from baton.protocol.failures import NOT_FINITE
from baton.protocol.jobs import Sample, Token
from baton.protocol.keys import ClusterKeys
from baton.protocol.media import MAX_TASK_BYTES
from baton.protocol.messages import (
    Accepted,
    Backlog,
    BeamResults,
    Busy,
    Cancel,
    Decode,
    EncodeLocally,
    Event,
    Failed,
    FetchTextAssets,
    PauseAck,
    Prefill,
    PromptLogprobs,
    RpcRequest,
    StoreTimeline,
    Task,
    TextAssetsReply,
    Ticket,
    ToWorker,
)
from baton.protocol.model_spec import ModelSpec, ModelStatus
from baton.protocol.workers import Load, RoleName, Totals, WorkerInfo, WorkerState
from baton.runtime.shutdown import while_running
from baton.worker.control import ControlHandler
from baton.worker.kv_copier import KVCopier
from baton.worker.logits_setup import LogitsProcessorSetup
from baton.worker.reconciler import ModelReconciler
from baton.worker.role import MOST_OFFERS, Role
from baton.worker.role_switch import MakeRole, RoleSwitch
from baton.worker.sessions import MAX_MESSAGE_BYTES, Session, Sessions
from baton.worker.settings import WorkerSettings
from baton.worker.stats import WorkerStats
from baton.worker.step_meter import StepMeter
from baton.worker.task_runner import RunTask, TaskRunner

log = logging.getLogger(__name__)

MakeTransport = Callable[[Endpoint, SocketGuard, int, SegmentHandler], Transport]

WATCH_SECONDS = 0.25
SHORTEST_PAUSE = 0.005
"""A neighbour takes about half of this to notice that a core is free."""


class Worker:
    def __init__(
        self,
        engine: Engine,
        settings: WorkerSettings,
        keys: ClusterKeys | None,
        totals: Totals,
        make_transport: MakeTransport,
        roles: dict[RoleName, MakeRole],
        role: RoleName,
        adapters: dict[str, str],
        see: RunTask | None,
    ) -> None:
        self.id = secrets.token_hex(6)
        self.host = settings.bind_address(has_secret=keys is not None)
        self.engine = engine
        self.scheduler = engine.scheduler
        self.compute: Executor = ThreadPoolExecutor(1, "compute")
        self.reconciler = ModelReconciler(self, adapters, self._changed) if engine.executor else None
        self._stall_timeout = settings.stall_timeout
        self._totals = totals
        self._meter = StepMeter(totals)
        self._journal = WorkerStats(self.scheduler, self._meter)
        self._owners: dict[Sequence, Session] = {}
        self._work = asyncio.Event()
        self._draining = self._stalled = False
        self._step_age: float | None = None

        self._steering = LogitsProcessorSetup(
            engine.logits_processors_factory, self._fail, partial(self._give_back, is_late=True), self._changed
        )
        self._tasks = self._pictures = None
        if see and engine.vision_encoder:
            self._tasks = TaskRunner(see, Totals(), self._changed)  # its time is not that of steps
            self._pictures = EncoderInputs(
                self._tasks, engine.vision_encoder.row_bytes, self._tell, self._fail, self._changed
            )
        self._guard = guard = SocketGuard(keys)
        self._copying = copying = KVCopier(engine, self._changed)
        self._receiving = KVReceiver(engine, totals, copying, guard, settings.ticket_timeout, self._arrived, self._fail)
        self.transport = make_transport(
            Endpoint(self.host, settings.advertise_host, settings.kv_port),
            guard,
            max(MAX_SEGMENT_BYTES, engine.cache.block_bytes),
            self._take,
        )
        self._sending = KVSender(engine, totals, copying, self.transport, self._journal.sent, self._end, self._fail)
        control = Endpoint(self.host, settings.advertise_host, settings.control_port)
        self.sessions = Sessions(
            self.id,
            control,
            guard,
            self.scheduler.pool,
            self._handle,
            self._abandon,
            self.load,
            self._serving,
            MAX_TASK_BYTES if see else MAX_MESSAGE_BYTES,
        )
        self.scheduler.on_revoked = self._give_back
        self._roles = RoleSwitch(self, roles, role, self._changed)
        self._desk = ControlHandler(self, self._journal, self._roles)

    @property
    def role(self) -> Role:
        return self._roles.current

    @property
    def state(self) -> WorkerState:
        return "stalled" if self._stalled else "draining" if self._draining else "ready"

    @property
    def _reported_state(self) -> WorkerState:
        return "draining" if self._roles.next and not self._stalled else self.state

    def _serving(self) -> ModelStatus | None:
        return self.reconciler.status if self.reconciler else None

    def is_cleared(self, number: int) -> bool:
        is_empty = not (self._owners or self.scheduler.pool.num_held or self.engine.overlap.busy)
        return is_empty and self.sessions.have_cleared(number)

    def adapters_in_use(self) -> set[str]:
        return {sequence.job.adapter for sequence in self._owners}

    async def run(self, info: WorkerInfo) -> None:
        if self.engine.executor:
            self.engine.logits_processors_factory.warm_up()
        try:
            tending = self._watch_steps(), self.sessions.beat(), self._copying.run()
            await while_running(
                self._step_forever(), *tending, *([self.reconciler.run(info)] if self.reconciler else [])
            )
        finally:
            self.compute.shutdown(wait=False)
            self.sessions.close()
            self.transport.close()

    async def _step_forever(self) -> None:
        loop, overlap, prefill_signal = asyncio.get_running_loop(), self.engine.overlap, self.engine.prefill_signal
        while True:
            if self._roles.advance() and prefill_signal:
                prefill_signal.announce(is_prefilling=False)
            self._work.clear()
            chunks = self.scheduler.schedule(self.role.prefill_tokens())
            if self._pictures:
                self._pictures.ask_for(self.scheduler.running, self.transport.address)
            # Whatever the last step has to report goes out while this one runs.
            self.sessions.flush_soon()
            if prefill_signal and self.role.borrows_cores:
                prefill_signal.announce(is_prefilling=bool(chunks))
            if not chunks and not overlap.busy:
                await self._work.wait()
                continue
            self._step_age = 0.0
            step = await loop.run_in_executor(self.compute, overlap.advance, chunks)
            self._step_age, self._stalled = None, False
            if (
                step
                and (spare := self._commit(step)) > SHORTEST_PAUSE
                and prefill_signal
                and prefill_signal.is_any_prefilling
            ):
                self.sessions.flush_soon()
                await asyncio.sleep(spare)

    async def _watch_steps(self) -> None:
        """Counts its own turns, not the clock, so a process that was frozen whole does not blame its engine."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if self._step_age is None or self._stalled:
                continue
            self._step_age += WATCH_SECONDS
            if self._step_age > self._stall_timeout:
                log.error("a step has taken over %g s (--stall-timeout); giving up all jobs", self._stall_timeout)
                self._stalled = True
                for sequence in list(self._owners):
                    self._fail(sequence, "its engine has stalled")

    def _commit(self, step: StepResult) -> float:
        chunks, samples, seconds = step
        self._journal.stepped(step)
        if any(chunk.sequence.scores_prompt for chunk in chunks):
            self._report_scores(chunks, samples)
        spoiled: list[int] = []  # their NaNs must not fail a later request that only starts in the same way
        for sequence, _, end, _, _, _ in chunks:
            if sequence.fault and sequence.fault[1] == NOT_FINITE:
                spoiled += sequence.blocks
            if sequence.fault and sequence.fault[0] == end and sequence in self._owners:
                self._steering.fault(sequence, sequence.fault[1])
        tokens, sending = self.scheduler.commit(chunks, samples), self._sending.sequences
        for block in reversed(spoiled):
            self.scheduler.pool.withdraw(block)
        self._totals.tokens_generated += len(tokens)
        for sequence, token in tokens:
            self._report(sequence, token)
            if sequence in sending:  # the rest of its answer is another worker's to write
                self.scheduler.pause(sequence)
        for chunk in chunks:
            if chunk.sequence in sending:
                self._sending.advance(chunk.sequence)
            elif chunk.sequence.search:
                self._report_beams(chunk.sequence)
        return self.role.stepped(chunks, seconds)

    def _report_scores(self, chunks: list[Chunk], samples: list[Sample]) -> None:
        """Those of prompt tokens, which come after the samples of the step's new tokens."""
        taken = sum(len(chunk.sampled) for chunk in chunks)
        for chunk in chunks:
            sequence, scores = chunk.sequence, samples[taken : taken + len(chunk.scored)]
            taken += len(scores)
            if scores and sequence in self._owners:
                self._owners[sequence].events.append(PromptLogprobs(sequence.job.id, chunk.start, scores))

    def _take(self, segment: Segment, payload: Payload, outcome: AckCallback) -> None:
        (self._pictures if self._pictures and segment.secret in self._pictures else self._receiving).take(
            segment, payload, outcome
        )

    def _tell(self, sequence: Sequence, event: Event) -> None:
        self._owners[sequence].events.append(event)

    def _arrived(self, sequence: Sequence, token: Token) -> None:
        """The sender may die before the router hears of this token, so it is repeated from here."""
        self._journal.arrived(sequence)
        self._report(sequence, self.scheduler.take_over(sequence, token))
        self._report_beams(sequence)
        self._changed()

    def _report(self, sequence: Sequence, token: Token) -> None:
        self._owners[sequence].events.append(token)
        if token.finish:
            self._end(sequence)

    def _report_beams(self, sequence: Sequence) -> None:
        if (
            sequence.search
            and sequence.search.best
            and sequence in self._owners
            and sequence not in self._sending.sequences
        ):
            self._owners[sequence].events.append(BeamResults(sequence.job.id, sequence.search.best))
            self._end(sequence)

    def _handle(self, session: Session, message: ToWorker) -> None:
        if isinstance(message, Decode | Prefill) and message.job.id not in session.jobs:
            sequence = Sequence(message.job, self.engine.fingerprint)
            session.events.append(answer := self._consider(session, sequence, message))
            if isinstance(answer, Accepted):
                session.jobs[message.job.id], self._owners[sequence] = sequence, session
                self._journal.accepted(sequence)
                if message.job.has_logits_processors:
                    self._steering.begin(sequence)
                self._changed()
        elif isinstance(message, Cancel) and message.job_id in session.jobs:
            self._end(session.jobs[message.job_id])
        elif isinstance(message, Cancel) and self._tasks is not None:
            self._tasks.cancel(session, message.job_id)
        elif isinstance(message, Task) and self._tasks is not None:
            self._tasks.offer(session, message, is_open=self.state == "ready")
        elif isinstance(message, EncodeLocally) and self._pictures:
            self._pictures.encode_here(message.secret)
        elif isinstance(message, FetchTextAssets):
            self.sessions.send(session, TextAssetsReply(self.engine.text))
        elif isinstance(message, StoreTimeline):
            self._journal.timelines.add(message.timeline)
        elif isinstance(message, Backlog):
            session.backlog = message.jobs
        elif isinstance(message, RpcRequest):
            self._desk.answer(message, partial(self.sessions.send, session))
        elif isinstance(message, PauseAck):
            session.cleared = message.number
        elif isinstance(message, ModelSpec) and self.reconciler:
            self.reconciler.hear(message)

    def _consider(self, session: Session, sequence: Sequence, offer: Decode | Prefill) -> Accepted | Busy | Failed:
        job, pool = offer.job, self.scheduler.pool
        if self.reconciler and not self.reconciler.admits(job, session.cleared):
            return Busy(job.id)
        if sequence.search and isinstance(offer, Decode) and sequence.search.most_blocks > pool.num_blocks:
            return Failed(job.id, "its beams could outgrow a worker's KV pool; lower max_tokens or n", own_fault=True)
        if objection := self.engine.objection(job, decodes=isinstance(offer, Decode)):
            return Failed(job.id, objection)
        if (state := self._reported_state) == "ready":
            return self.role.admit(sequence, offer)
        if state == "draining" and job.recovered:  # its KV is in the cache here
            if isinstance(offer, Prefill):  # it is moving away
                return self.prefill_for(sequence, offer)
            if not offer.moving:  # its new worker had no room after all
                return self.role.admit(sequence, offer)
        return Busy(job.id)

    def now(self) -> float:
        return time.monotonic()

    def issue_ticket(self, sequence: Sequence) -> Ticket:
        return self._receiving.issue(sequence, self.transport.address)

    def prefill_for(self, sequence: Sequence, offer: Prefill) -> Accepted | Failed:
        job, scheduler = offer.job, self.scheduler
        if differences := self.engine.fingerprint.differences(offer.ticket.fingerprint):
            return Failed(job.id, f"the two workers differ in {', '.join(differences)}")
        if not 0 <= offer.ticket.held_tokens < len(sequence.tokens):
            return Failed(job.id, "the ticket is for another job")
        if not job.is_probe:
            scheduler.enqueue_prompt(sequence)
        elif scheduler.reserve(sequence):
            scheduler.mark_computed(sequence, len(sequence.tokens))
            sequence.append(Sample(0))
        else:
            return Failed(job.id, "it has no room for the probe")
        self._sending.begin(sequence, offer.ticket)
        return Accepted(job.id)

    def _fail(self, sequence: Sequence, reason: str, own_fault: bool = False) -> None:
        self._owners[sequence].events.append(Failed(sequence.job.id, reason, own_fault))
        self._end(sequence)

    def _give_back(self, sequence: Sequence, is_late: bool = False) -> None:
        """It is nobody's failure if an older stream needed a ticket's blocks, or a step could not wait for a mask."""
        self._owners[sequence].events.append(Busy(sequence.job.id, is_late))
        self._end(sequence)

    def _abandon(self, session: Session) -> None:
        if self._tasks is not None:
            self._tasks.cancel(session)
        for sequence in list(session.jobs.values()):
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        """Every job leaves through here."""
        session = self._owners.pop(sequence)
        del session.jobs[sequence.job.id]
        session.request_stats.append(self._journal.ended(sequence))
        self._receiving.drop(sequence)
        self._sending.drop(sequence)
        self._steering.drop(sequence)
        if self._pictures:
            self._pictures.drop(sequence)
        self.scheduler.remove(sequence)
        self._changed()

    def _changed(self) -> None:
        self._work.set()
        self.sessions.flush_soon()

    def drain(self) -> None:
        self._draining = True
        self._roles.stop("it is draining")
        self.sessions.refuse_newcomers()
        self._changed()

    def load(self) -> Load:
        scheduler, totals, state = self.scheduler, self._totals, self._reported_state
        status = self._serving()
        totals.preemptions, totals.flips = scheduler.preemptions, self._roles.flips
        totals.draft_tokens, totals.draft_tokens_accepted = scheduler.draft_tokens, scheduler.draft_tokens_accepted
        totals.frames_rejected = dict(self._guard.rejected)
        totals.disconnects = self.sessions.disconnects + self.transport.disconnects
        return Load(
            state=state,
            room=min(self.role.room(), MOST_OFFERS) if state == "ready" else 0,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(scheduler.reserved),
            queued_tokens=scheduler.queued_tokens,
            kv_blocks_total=scheduler.pool.num_blocks,
            kv_blocks_held=scheduler.pool.num_held,
            compute_seconds=self._meter.pace.seconds_per_token,
            transfer_seconds=self._sending.pace.seconds_per_token,
            totals=totals,
            role=self.role.name,
            next_role=self._roles.next,
            step_cost=self._meter.step_cost,
            most_jobs=scheduler.max_num_seqs,
            backlog=self.sessions.backlog,
            is_paused=bool(status and (status.pausing or status.released) and not status.problem),
            warnings=self.engine.warnings + self.transport.warnings,
        )
