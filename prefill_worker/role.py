"""Reads prompts in full steps, samples one token of each, and sends the KV to a decode worker."""

from baton.engine.core.scheduler import Chunk
from baton.engine.core.sequence import Sequence
from baton.protocol.messages import Accepted, Busy, Decode, Failed, Prefill
from baton.protocol.workers import RoleName
from baton.worker.role import Host

STEPS_QUEUED = 2
"""Enough to stay busy. Any more waits at a router, where it holds no blocks and can go to another worker."""


class PrefillRole:
    name: RoleName = "prefill"
    borrows_cores = True

    def __init__(self, worker: Host) -> None:
        self._worker = worker
        self._scheduler = worker.scheduler
        self._scheduler.room_to_grow = 0

    def room(self) -> int:
        scheduler = self._scheduler
        if scheduler.queued_tokens >= STEPS_QUEUED * scheduler.max_num_batched_tokens:
            return 0
        return max(0, scheduler.max_num_seqs - len(scheduler))

    def admit(self, sequence: Sequence, offer: Decode | Prefill) -> Accepted | Busy | Failed:
        # An offer for the other role was on its way during a flip.
        if not isinstance(offer, Prefill) or not (self.room() or offer.job.recovered):
            return Busy(offer.job.id)
        return self._worker.prefill_for(sequence, offer)

    def prefill_tokens(self) -> int:
        return self._scheduler.max_num_batched_tokens

    def stepped(self, chunks: list[Chunk], seconds: float) -> float:
        """Every step is as large as it can be, so there is nothing to learn."""
        return 0.0
