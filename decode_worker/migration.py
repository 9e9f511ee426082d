"""Live migration: which jobs a draining worker still admits, so that its streams can move to other workers.

To move a stream, its router offers it as a recovered job to a new decode worker, and brings that worker's ticket
back here in a `Prefill`. This worker plays the prefill worker's part of an ordinary KV hand-off, and finds all but
the last block in its prefix cache.
"""

from baton.engine.core.sequence import Sequence
from baton.prefill_worker.kv_sender import KVSender
from baton.protocol.messages import Busy, Decode, Prefill
from baton.worker.role import Role, Verdict


def admit_while_draining(sender: KVSender, role: Role, sequence: Sequence, offer: Decode | Prefill) -> Verdict:
    """Refuses new jobs, and admits a recovered one that is moving away or has nowhere else to go."""
    if not offer.job.recovered:
        return Busy(offer.job.id)
    if isinstance(offer, Prefill):  # The stream is moving away, and its KV is in the prefix cache here.
        return sender.prefill_for(sequence, offer)
    if offer.moving:  # The stream is leaving another worker, and can stay there.
        return Busy(offer.job.id)
    return role.admit(sequence, offer)  # The stream's new worker had no room after all, so it goes on here.
