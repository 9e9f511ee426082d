"""Tickets: blocks that are reserved for KV from another worker.

Only this side writes into its pool, and only for a live ticket. A write happens in one turn of the
event loop, so no ticket can end, and no block can change hands, while one is in progress.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from engine.engine import Engine
from engine.sequence import Sequence
from kv_transfer.interface import Segment
from protocol.channel import Guard
from protocol.jobs import Token
from protocol.messages import TICKET_GONE, Ticket
from protocol.workers import Totals


@dataclass
class _Expected:
    sequence: Sequence
    next_block: int
    deadline: asyncio.TimerHandle


class Receiving:
    def __init__(
        self,
        engine: Engine,
        totals: Totals,
        guard: Guard,
        timeout: float,
        arrived: Callable[[Sequence, Token], None],
        failed: Callable[[Sequence, str], None],
    ) -> None:
        self._engine = engine
        self._totals = totals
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
        self._expected[secret] = _Expected(sequence, next_block, self._deadline(sequence))
        return Ticket(secret, address, self._engine.fingerprint, sequence.num_computed)

    def _deadline(self, sequence: Sequence) -> asyncio.TimerHandle:
        reason = f"no KV arrived for {self._timeout:g} s"
        return asyncio.get_running_loop().call_later(self._timeout, self._failed, sequence, reason)

    def drop(self, sequence: Sequence) -> None:
        if secret := self._secrets.pop(sequence, None):
            self._expected.pop(secret).deadline.cancel()

    def take(self, segment: Segment, payload: memoryview) -> str | None:
        if (expected := self._expected.get(segment.secret)) is None:
            self._guard.rejected["no_ticket"] += 1  # not logged: after any cancel, some data is on its way
            return TICKET_GONE
        sequence, end = expected.sequence, segment.first_block + segment.num_blocks
        if not self._fits(expected, segment, payload):
            reason = "the KV that arrived is not what the ticket calls for"
            self._guard.reject("malformed", reason)
            self._failed(sequence, reason)
            return reason
        self._engine.cache.write(sequence.blocks[segment.first_block : end], payload)
        self._totals.kv_bytes_received += len(payload)
        if segment.token is None:
            expected.deadline.cancel()
            expected.next_block, expected.deadline = end, self._deadline(sequence)
        else:
            self.drop(sequence)
            self._engine.scheduler.mark_computed(sequence, len(sequence.tokens))
            sequence.cached_tokens = segment.token.cached_tokens
            self._arrived(sequence, sequence.append(segment.token.sample))
        return None

    def _fits(self, expected: _Expected, segment: Segment, payload: memoryview) -> bool:
        """Segments come in order, and the one that completes the KV is the one with the token."""
        sequence, token = expected.sequence, segment.token
        missing = self._engine.scheduler.blocks_for(len(sequence.tokens)) - expected.next_block
        return (
            segment.first_block == expected.next_block
            and 0 < segment.num_blocks <= missing
            and len(payload) == segment.num_blocks * self._engine.cache.block_bytes
            and (token is not None) == (segment.num_blocks == missing)
            and (token is None or token.position == sequence.next_position)
            and (token is None or token.sample.token_id < self._engine.text.vocab_size)
        )
