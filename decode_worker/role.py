"""The decode role: it reserves blocks for each job, receives its KV or prefills it locally, and generates tokens."""

from baton.decode_worker.pacing import Pacer
from baton.decode_worker.settings import DecodeSettings
from baton.engine.core.scheduler import Chunk
from baton.engine.core.sequence import Sequence
from baton.protocol.messages import Accepted, Busy, Decode, Prefill
from baton.protocol.workers import RoleName
from baton.worker.role import RoleHost

RESERVED_OUTPUT_TOKENS = 32
"""A reservation covers this many tokens beyond the known ones, so that a new stream has room to grow."""
CLOSED_SECONDS = 1.0
"""The longest that admission stays closed after a job did not fit."""


class DecodeRole:
    """Admits `Decode` offers whose blocks fit, and limits the prefill in each step to protect inter-token latency."""

    name: RoleName = "decode"
    borrows_cores = hands_off = False

    def __init__(self, worker: RoleHost, settings: DecodeSettings) -> None:
        self._worker = worker
        self._scheduler = worker.scheduler
        self._scheduler.room_to_grow = RESERVED_OUTPUT_TOKENS
        self._pacer = Pacer(settings.mixed_step_ms and settings.mixed_step_ms / 1000)
        self._closed_until = 0.0
        self._jobs_when_closed = 0
        self._free_blocks_when_closed = 0

    def room(self) -> int:
        """After a job did not fit, there is no room until something leaves. Otherwise small jobs would starve it."""
        scheduler = self._scheduler
        is_closed = (
            len(scheduler) >= self._jobs_when_closed
            and scheduler.kv.pool.num_free <= self._free_blocks_when_closed
            and self._worker.now() < self._closed_until
        )
        if is_closed or scheduler.waiting:
            return 0
        return max(0, scheduler.max_num_seqs - len(scheduler))

    def admit(self, sequence: Sequence, offer: Decode | Prefill) -> Accepted | Busy:
        job, scheduler = sequence.job, self._scheduler
        if not isinstance(offer, Decode):  # The router sent it before it learned of a flip.
            return Busy(job.id)
        must_accept = job.recovered and not offer.moving  # Such a stream has lost its worker.
        if not self.room() and not must_accept:
            return Busy(job.id)
        if not scheduler.reserve(sequence, offer.local_tokens):
            if must_accept:
                scheduler.enqueue(sequence)
                return Accepted(job.id)
            if job.is_batch:  # Others must not be kept out for its sake.
                return Busy(job.id)
            self._jobs_when_closed = len(scheduler)
            self._free_blocks_when_closed = scheduler.kv.pool.num_free
            self._closed_until = self._worker.now() + CLOSED_SECONDS
            return Busy(job.id)
        if not sequence.awaits_kv:
            scheduler.start(sequence)
            return Accepted(job.id)
        return Accepted(job.id, self._worker.issue_ticket(sequence))

    def prefill_budget(self) -> int:
        scheduler = self._scheduler
        streams = sum(sequence.num_uncomputed == 1 for sequence in scheduler.running) + len(scheduler.reserved)
        return self._pacer.prefill_budget(streams) if streams else scheduler.max_num_batched_tokens

    def after_step(self, chunks: list[Chunk], seconds: float) -> float:
        prefill_tokens = sum(chunk.end - chunk.start for chunk in chunks if chunk.end - chunk.start > 1)
        self._pacer.observe(prefill_tokens, seconds)
        if prefill_tokens:
            return 0.0
        # The worker keeps at least half of its cores' time, and a step and its pause stay within the ITL target.
        return min(seconds, self._pacer.target_seconds - seconds)
