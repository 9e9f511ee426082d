"""Reads prompts in full steps, samples one token of each, and sends the KV to a decode worker."""

from engine.scheduler import Chunk
from engine.sequence import Sequence
from protocol.jobs import Token
from protocol.messages import Accepted, Busy, Decode, Failed, Prefill
from protocol.workers import RoleName
from worker.worker import Worker

STEPS_QUEUED = 2
"""Enough to stay busy. Any more waits at a router, where it holds no blocks and can go to another worker."""


class PrefillRole:
    name: RoleName = "prefill"

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._scheduler = worker.scheduler
        self._scheduler.room_to_grow = 0

    def room(self) -> int:
        scheduler = self._scheduler
        if scheduler.queued_tokens >= STEPS_QUEUED * scheduler.max_num_batched_tokens:
            return 0
        return max(0, scheduler.max_num_seqs - len(scheduler))

    def admit(self, sequence: Sequence, offer: Decode | Prefill) -> Accepted | Busy | Failed:
        job = sequence.job
        if not isinstance(offer, Prefill):
            return Failed(job.id, "a prefill worker does not decode")
        if differences := self._worker.engine.fingerprint.differences(offer.ticket.fingerprint):
            return Failed(job.id, f"the two workers differ in {', '.join(differences)}")
        if not 0 <= offer.ticket.held_tokens < len(sequence.tokens):
            return Failed(job.id, "the ticket is for another job")
        if not self.room() and not job.recovered:
            return Busy(job.id)
        # Reserved now if possible, so that a cached prefix neither counts as queued work nor gets evicted.
        if not self._scheduler.waiting and self._scheduler.reserve(sequence):
            self._scheduler.start(sequence)
        else:
            self._scheduler.enqueue(sequence)
        self._worker.sending.begin(sequence, offer.ticket)
        self._worker.sending.advance(sequence)
        return Accepted(job.id)

    def prefill_tokens(self) -> int:
        return self._scheduler.max_num_batched_tokens

    def produced(self, sequence: Sequence, token: Token) -> None:
        self._scheduler.pause(sequence)

    def stepped(self, chunks: list[Chunk], seconds: float) -> None:
        for chunk in chunks:
            self._worker.sending.advance(chunk.sequence)
