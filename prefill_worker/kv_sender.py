"""Sends a sequence's KV to the holder of its ticket, block by block as the steps compute it.

The sequence keeps its blocks until the receiver has confirmed the last of them.
"""

import time
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial

from baton.engine.core.sequence import Sequence
from baton.engine.engine import Engine
from baton.kv_transfer.interface import Payload, Segment, Transport
from baton.protocol.messages import Ticket
from baton.protocol.workers import Totals
from baton.worker.kv_copier import KVCopier
from baton.worker.time_per_token import TimePerToken

WINDOW = 4
"""Unconfirmed segments for each receiver. It bounds the copies that wait for a slow one."""


@dataclass
class _Transfer:
    ticket: Ticket
    next_block: int


class KVSender:
    def __init__(
        self,
        engine: Engine,
        totals: Totals,
        copying: KVCopier,
        transport: Transport,
        sending: Callable[[Sequence, int], None],
        sent: Callable[[Sequence], None],
        failed: Callable[[Sequence, str], None],
    ) -> None:
        self._scheduler = engine.scheduler
        self._segment_blocks = max(1, engine.cache.segment_bytes // engine.cache.block_bytes)
        self._totals = totals
        self._copying = copying
        self._transport = transport
        self._sending = sending
        self._sent = sent
        self._failed = failed
        self._transfers: dict[Sequence, _Transfer] = {}
        self._unconfirmed: Counter[str] = Counter()
        self._last_receipt = 0.0
        self.pace = TimePerToken()

    def begin(self, sequence: Sequence, ticket: Ticket) -> None:
        self._transfers[sequence] = _Transfer(ticket, ticket.held_tokens // self._scheduler.block_size)
        self.advance(sequence)

    @property
    def sequences(self) -> Container[Sequence]:
        """A live view of those that are being sent."""
        return self._transfers.keys()

    def drop(self, sequence: Sequence) -> None:
        self._transfers.pop(sequence, None)

    def advance(self, sequence: Sequence) -> None:
        """Send what has been computed: full blocks, and once there is a token to follow it, the rest."""
        if (transfer := self._transfers.get(sequence)) is None:
            return
        scheduler, token, address = self._scheduler, sequence.last_token, transfer.ticket.address
        ready = scheduler.blocks_for(sequence.num_computed) if token else sequence.num_computed // scheduler.block_size
        while transfer.next_block < ready and self._unconfirmed[address] < WINDOW:
            first = transfer.next_block
            end = transfer.next_block = min(ready, first + self._segment_blocks)
            self._unconfirmed[address] += 1
            segment = Segment(transfer.ticket.secret, first, end - first, token if end == ready else None)
            send = partial(self._send, sequence, address, segment)
            self._copying.read(sequence.blocks[first:end], self._transport.on_device(address), send)

    def _send(self, sequence: Sequence, address: str, segment: Segment, payload: Payload) -> None:
        if sequence not in self._transfers:
            self._open_window(address)
            return
        self._totals.kv_bytes_sent += len(payload)
        self._sending(sequence, len(payload))
        outcome = partial(self._confirmed, sequence, address, segment, time.monotonic())
        self._transport.send(address, segment, payload, outcome)

    def _confirmed(self, sequence: Sequence, address: str, segment: Segment, sent: float, refusal: str | None) -> None:
        if refusal is None:
            began, self._last_receipt = max(sent, self._last_receipt), time.monotonic()  # segments overlap
            self.pace.observe(segment.num_blocks * self._scheduler.block_size, self._last_receipt - began)
            self._totals.kv_send_seconds += self._last_receipt - began
        if sequence in self._transfers:
            if refusal:
                self._failed(sequence, refusal)
            elif segment.token:
                self._sent(sequence)
        self._open_window(address)

    def _open_window(self, address: str) -> None:
        self._unconfirmed -= Counter([address])
        for sequence, transfer in self._transfers.items():  # the oldest first
            if transfer.ticket.address == address:
                self.advance(sequence)
