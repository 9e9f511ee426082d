"""Tickets: blocks that are reserved for KV from another worker.

Only this side writes into its pool, and only for a live ticket.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from baton.engine.core.sequence import Sequence
from baton.engine.engine import Engine
from baton.kv_transfer.interface import AckCallback, Payload, Segment
from baton.protocol.channel import SocketGuard
from baton.protocol.jobs import Sample, Token
from baton.protocol.messages import TICKET_GONE, Ticket
from baton.protocol.workers import Totals
from baton.worker.kv_copier import KVCopier

PICTURES_PATIENCE = 30
"""How many times longer the first KV may take if pictures must be encoded, since they wait for other jobs' too."""


@dataclass
class _Expected:
    sequence: Sequence
    next_block: int
    deadline: asyncio.TimerHandle


class KVReceiver:
    def __init__(
        self,
        engine: Engine,
        totals: Totals,
        copying: KVCopier,
        guard: SocketGuard,
        timeout: float,
        arrived: Callable[[Sequence, Token], None],
        failed: Callable[[Sequence, str], None],
    ) -> None:
        self._engine = engine
        self._totals = totals
        self._copying = copying
        self._guard = guard
        self._timeout = timeout
        self._arrived = arrived
        self._failed = failed
        self._expected: dict[bytes, _Expected] = {}
        self._secrets: dict[Sequence, bytes] = {}

    def issue(self, sequence: Sequence, address: str) -> Ticket:
        """A ticket for whatever a reserved sequence lacks."""
        secret = self._secrets[sequence] = secrets.token_bytes(16)
        next_block = sequence.num_computed // self._engine.scheduler.block_size
        seconds = self._timeout * (PICTURES_PATIENCE if sequence.missing_mm_items() else 1)
        self._expected[secret] = _Expected(sequence, next_block, self._deadline(sequence, seconds))
        return Ticket(secret, address, self._engine.fingerprint, sequence.num_computed)

    def _deadline(self, sequence: Sequence, seconds: float) -> asyncio.TimerHandle:
        reason = f"no KV arrived for {seconds:g} s"
        return asyncio.get_running_loop().call_later(seconds, self._failed, sequence, reason)

    def drop(self, sequence: Sequence) -> None:
        if secret := self._secrets.pop(sequence, None):
            self._expected.pop(secret).deadline.cancel()

    def take(self, segment: Segment, payload: Payload, outcome: AckCallback) -> None:
        if (expected := self._expected.get(segment.secret)) is None:
            self._guard.rejected["no_ticket"] += 1  # not logged: after any cancel, some data is on its way
            outcome(TICKET_GONE)
        elif not self._fits(expected, segment, payload):
            reason = "the KV that arrived is not what the ticket calls for"
            self._guard.reject("malformed", reason)
            self._failed(expected.sequence, reason)
            outcome(reason)
        else:
            expected.deadline.cancel()
            expected.deadline = self._deadline(expected.sequence, self._timeout)
            expected.next_block += segment.num_blocks
            blocks = expected.sequence.blocks[segment.first_block : expected.next_block]
            self._copying.write(blocks, payload, partial(self._written, segment, len(payload), outcome))

    def _written(self, segment: Segment, size: int, outcome: AckCallback) -> None:
        self._totals.kv_bytes_received += size
        if (expected := self._expected.get(segment.secret)) and (token := segment.token):
            self.drop(expected.sequence)
            self._arrived(expected.sequence, token)
        outcome(None if expected else TICKET_GONE)

    def _fits(self, expected: _Expected, segment: Segment, payload: Payload) -> bool:
        """Segments come in order, and the one that completes the KV is the one with the token."""
        sequence, token = expected.sequence, segment.token
        missing = self._engine.scheduler.blocks_for(len(sequence.tokens)) - expected.next_block
        return (
            segment.first_block == expected.next_block
            and 0 < segment.num_blocks <= missing
            and len(payload) == segment.num_blocks * self._engine.cache.block_bytes
            and (token is not None) == (segment.num_blocks == missing)
            and (token is None or token.position == sequence.next_position)
            and (token is None or self._is_in_vocabulary(token.sample))
        )

    def _is_in_vocabulary(self, sample: Sample) -> bool:
        """A beam search goes on from the alternatives, so a step reads their embeddings too."""
        token_ids = (sample.token_id, *(token_id for token_id, _ in sample.alternatives))
        return all(0 <= token_id < self._engine.text.vocab_size for token_id in token_ids)
