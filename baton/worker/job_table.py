"""The jobs on a worker, and the router session that owns each of them.

A job goes through these states on a worker, in this order:

1. Offered. A router sends `Decode` or `Prefill`, and `admission.py` answers, at once or after loading the job's
   prefix from a tier. Only an accepted job enters the table and the scheduler.
2. Waiting. The job is queued for KV blocks. It skips this state if they were reserved at admission.
3. Receiving KV, if a decode worker gave a ticket for it. Its blocks are reserved while another worker runs its
   prefill (`decode_worker/kv_receiver.py`).
4. Running. The engine loop steps it, once its logits processors and image embeddings are ready, and reports each
   token to its router. Preemption sends it back to waiting.
5. Sending KV, if it was offered as `Prefill`. It stops after one token, and keeps its blocks until the decode worker
   has acknowledged them all (`prefill_worker/kv_sender.py`).
6. Ended. It has finished, failed, been cancelled, been given back to its router, or lost its session. This can
   happen in any state from 2 on, and always goes through `JobTable.end`.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.protocol.jobs import Token
from baton.protocol.messages import BeamResults, Busy, Event, Failed
from baton.worker.sessions import Session
from baton.worker.stats import WorkerStats


class JobObserver(Protocol):
    """Something that keeps state for each job, and so must know when jobs enter and leave the table."""

    def on_accepted(self, sequence: Sequence) -> None: ...

    def on_ended(self, sequence: Sequence) -> None: ...


class JobTable:
    """Maps each accepted sequence to its session, and queues the job's events for that session's next report."""

    def __init__(self, scheduler: Scheduler, stats: WorkerStats, wake: Callable[[], None]) -> None:
        self.observers: list[JobObserver] = []
        self._scheduler = scheduler
        self._stats = stats
        self._wake = wake
        self._owners: dict[Sequence, Session] = {}
        scheduler.on_revoked = self.give_back

    def __len__(self) -> int:
        return len(self._owners)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._owners

    def __iter__(self) -> Iterator[Sequence]:
        """Iterates over a snapshot, so the caller may end jobs as it goes."""
        return iter(list(self._owners))

    def add(self, session: Session, sequence: Sequence) -> None:
        """Records a sequence that has just been admitted into the scheduler."""
        session.jobs[sequence.job.id] = sequence
        self._owners[sequence] = session
        self._stats.record_accepted(sequence)
        for observer in self.observers:
            observer.on_accepted(sequence)
        self._wake()

    def report(self, sequence: Sequence, event: Event) -> None:
        self._owners[sequence].events.append(event)

    def report_token(self, sequence: Sequence, token: Token) -> None:
        """Reports a token, and ends the job if that was its last."""
        self._owners[sequence].events.append(token)
        if token.finish:
            self.end(sequence)

    def finish_beam_search(self, sequence: Sequence) -> None:
        """Reports the results and ends the job, if it is a beam search that has finished."""
        if sequence.search and sequence.search.best and sequence in self._owners:
            self.report(sequence, BeamResults(sequence.job.id, sequence.search.best))
            self.end(sequence)

    def fail(self, sequence: Sequence, reason: str, own_fault: bool = False) -> None:
        """Ends a job with `Failed`. With `own_fault` the request itself is the cause, so the router does not retry."""
        self.report(sequence, Failed(sequence.job.id, reason, own_fault))
        self.end(sequence)

    def give_back(self, sequence: Sequence, is_late: bool = False) -> None:
        """Ends a job with `Busy`, so that its router queues it again and counts no failure.

        This happens when an older stream needs the job's reserved blocks, or, with `is_late`, when a step could not
        wait for the mask of the job's grammar.
        """
        self.report(sequence, Busy(sequence.job.id, is_late))
        self.end(sequence)

    def end(self, sequence: Sequence) -> None:
        """Removes a job from the table, the observers and the scheduler. Every job leaves through here."""
        session = self._owners.pop(sequence)
        del session.jobs[sequence.job.id]
        session.request_stats.append(self._stats.record_ended(sequence))
        for observer in self.observers:
            observer.on_ended(sequence)
        self._scheduler.remove(sequence)
        self._wake()
