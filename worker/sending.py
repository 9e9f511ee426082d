"""Sends a sequence's KV to the holder of its ticket, block by block as the steps compute it.

The sequence keeps its blocks until the receiver has confirmed the last of them.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from engine.engine import Engine
from engine.sequence import Sequence
from kv_transfer.interface import Segment, Transport
from protocol.messages import Ticket
from protocol.workers import Totals
from worker.pace import Pace

SEGMENT_BYTES = 1 << 20
WINDOW = 4
"""Unconfirmed segments for each sequence. It bounds the copies that wait for a slow receiver."""


@dataclass
class _Transfer:
    ticket: Ticket
    next_block: int
    unconfirmed: int = 0


class Sending:
    def __init__(
        self,
        engine: Engine,
        totals: Totals,
        transport: Transport,
        sent: Callable[[Sequence], None],
        failed: Callable[[Sequence, str], None],
    ) -> None:
        self._engine = engine
        self._totals = totals
        self._transport = transport
        self._sent = sent
        self._failed = failed
        self._transfers: dict[Sequence, _Transfer] = {}
        self._last_receipt = 0.0
        self.pace = Pace()

    def begin(self, sequence: Sequence, ticket: Ticket) -> None:
        self._transfers[sequence] = _Transfer(ticket, ticket.held_tokens // self._engine.scheduler.block_size)
        self.advance(sequence)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._transfers

    def drop(self, sequence: Sequence) -> None:
        self._transfers.pop(sequence, None)

    def advance(self, sequence: Sequence) -> None:
        """Send what has been computed: full blocks, and once there is a token to follow it, the rest."""
        if (transfer := self._transfers.get(sequence)) is None:
            return
        scheduler, cache, token = self._engine.scheduler, self._engine.cache, sequence.last_token
        ready = scheduler.blocks_for(sequence.num_computed) if token else sequence.num_computed // scheduler.block_size
        while transfer.next_block < ready and transfer.unconfirmed < WINDOW:
            first = transfer.next_block
            end = transfer.next_block = min(ready, first + max(1, SEGMENT_BYTES // cache.block_bytes))
            transfer.unconfirmed += 1
            segment = Segment(transfer.ticket.secret, first, end - first, token if end == ready else None)
            payload = cache.read(sequence.blocks[first:end])
            self._totals.kv_bytes_sent += len(payload)
            outcome = partial(self._confirmed, sequence, transfer, segment, time.monotonic())
            self._transport.send(transfer.ticket.address, segment, payload, outcome)

    def _confirmed(
        self, sequence: Sequence, transfer: _Transfer, segment: Segment, sent: float, refusal: str | None
    ) -> None:
        if refusal is None:
            began, self._last_receipt = max(sent, self._last_receipt), time.monotonic()  # segments overlap
            self.pace.observe(segment.num_blocks * self._engine.scheduler.block_size, self._last_receipt - began)
        if self._transfers.get(sequence) is not transfer:
            return
        transfer.unconfirmed -= 1
        if refusal:
            self._failed(sequence, refusal)
        elif segment.token:
            self._sent(sequence)
        else:
            self.advance(sequence)
