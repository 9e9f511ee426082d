"""Reserves blocks for each job, takes its KV or computes it, and writes the answer."""

from baton.decode_worker.pacing import Pacer
from baton.decode_worker.settings import DecodeSettings
from baton.engine.core.scheduler import Chunk
from baton.engine.core.sequence import Sequence
from baton.protocol.messages import Accepted, Busy, Decode, Prefill
from baton.protocol.workers import RoleName
from baton.worker.role import Host

ROOM_TO_GROW = 32
CLOSED_SECONDS = 1.0


class DecodeRole:
    name: RoleName = "decode"
    borrows_cores = False

    def __init__(self, worker: Host, settings: DecodeSettings) -> None:
        self._worker = worker
        self._scheduler = worker.scheduler
        self._scheduler.room_to_grow = ROOM_TO_GROW
        self._mixed_step_seconds = settings.mixed_step_ms / 1000
        self._pacer = Pacer(self._mixed_step_seconds)
        self._closed_until = 0.0
        self._closed_with = (0, 0)

    def room(self) -> int:
        """Once a job has not fitted there is no room until something leaves, or small jobs would starve it."""
        scheduler = self._scheduler
        jobs, free = self._closed_with
        closed = len(scheduler) >= jobs and scheduler.pool.num_free <= free and self._worker.now() < self._closed_until
        return 0 if closed or scheduler.waiting else max(0, scheduler.max_num_seqs - len(scheduler))

    def admit(self, sequence: Sequence, offer: Decode | Prefill) -> Accepted | Busy:
        job, scheduler = sequence.job, self._scheduler
        if not isinstance(offer, Decode):  # it was on its way during a flip
            return Busy(job.id)
        insists = job.recovered and not offer.moving
        if not self.room() and not insists:
            return Busy(job.id)
        if not scheduler.reserve(sequence):
            if insists:
                scheduler.enqueue(sequence)
                return Accepted(job.id)
            self._closed_with = len(scheduler), scheduler.pool.num_free
            self._closed_until = self._worker.now() + CLOSED_SECONDS
            return Busy(job.id)
        if offer.local_tokens is None or sequence.num_uncomputed <= offer.local_tokens:
            scheduler.start(sequence)
            return Accepted(job.id)
        return Accepted(job.id, self._worker.issue_ticket(sequence))

    def prefill_tokens(self) -> int:
        scheduler = self._scheduler
        streams = sum(sequence.num_uncomputed == 1 for sequence in scheduler.running) + len(scheduler.reserved)
        return self._pacer.prefill_tokens(streams) if streams else scheduler.max_num_batched_tokens

    def stepped(self, chunks: list[Chunk], seconds: float) -> float:
        if prefilled := sum(chunk.end - chunk.start for chunk in chunks if chunk.end - chunk.start > 1):
            self._pacer.observe(prefilled, seconds)
            return 0.0
        return min(seconds, self._mixed_step_seconds - seconds)  # it keeps at least half of its cores' time
