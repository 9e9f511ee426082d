"""Admission control: a worker answers each offered job at once, with `Accepted`, `Busy` or `Failed`.

The worker decides and not the router, because many routers see the same free slot.
"""

from baton.engine.core.sequence import Sequence
from baton.protocol.messages import Accepted, Busy, Decode, Failed, Prefill
from baton.worker.batch_policy import BatchPolicy
from baton.worker.component import WorkerContext, WorkerParts
from baton.worker.control import ControlHost
from baton.worker.role import Verdict
from baton.worker.sessions import Session


class Admission:
    """Makes the checks that hold for every role, and leaves the question of room to the current role."""

    def __init__(self, worker: ControlHost, context: WorkerContext, parts: WorkerParts, batches: BatchPolicy) -> None:
        self._batches = batches
        self._worker = worker
        self._engine = context.engine
        self._jobs = context.jobs
        self._roles = parts.roles
        self._admit_while_draining = parts.admit_while_draining

    def offer(self, session: Session, offer: Decode | Prefill) -> None:
        """Answers an offer. One that repeats the id of a job that the session already has is ignored."""
        if offer.job.id in session.jobs:
            return
        sequence = Sequence(offer.job, self._engine.fingerprint)
        verdict = self._decide(session, sequence, offer)
        session.events.append(verdict)
        if isinstance(verdict, Accepted):
            self._jobs.add(session, sequence)

    def _decide(self, session: Session, sequence: Sequence, offer: Decode | Prefill) -> Verdict:
        job, reconciler, decodes = offer.job, self._worker.reconciler, isinstance(offer, Decode)
        if reconciler and not reconciler.admits(job, session.acked_pause):
            return Busy(job.id)
        if fault := self._engine.request_fault(sequence, decodes):
            return Failed(job.id, fault, own_fault=True)
        if reason := self._engine.rejection_reason(job, decodes=decodes):
            return Failed(job.id, reason)
        state = self._worker.reported_state
        if state == "ready":
            return self._batches.admit(sequence, offer)
        if state == "draining":
            return self._admit_while_draining(self._roles.current, sequence, offer)
        return Busy(job.id)
