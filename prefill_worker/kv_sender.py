"""The sending half of the KV hand-off. `decode_worker/kv_receiver.py` is the receiving half.

1. A `Prefill` message brings a ticket from the decode worker, and `prefill_for` queues the prompt.
2. After each step, the blocks that it filled are copied out of the pool and sent, so the transfer overlaps the
   prefill. Blocks that the decode worker already has are skipped.
3. The last step samples the first token. The sequence is not stepped again, and the token goes both to the router
   and, in the last segment, to the decode worker.
4. The sequence keeps its blocks until the decode worker has acknowledged that segment. Then the job ends here.
"""

import time
from collections import Counter
from dataclasses import dataclass
from functools import partial

from baton.engine.core.sequence import Sequence
from baton.engine.executor.overlap import StepResult
from baton.kv_transfer.interface import Payload, Segment
from baton.protocol.jobs import Sample, Token
from baton.protocol.messages import Accepted, Failed, Prefill, Ticket
from baton.worker.component import Component, WorkerContext
from baton.worker.time_per_token import TimePerToken

MAX_UNACKED_SEGMENTS = 4
"""The send window for each receiver. It bounds the memory of the copies that wait for a slow one."""


@dataclass
class _Transfer:
    ticket: Ticket
    next_block: int


class KVSender(Component):
    """Prefills jobs for other workers, and sends their KV as the steps compute it."""

    def __init__(self, context: WorkerContext) -> None:
        self.transfer_time = TimePerToken()
        self._engine = engine = context.engine
        self._scheduler = engine.scheduler
        self._jobs = context.jobs
        self._stats = context.stats
        self._totals = context.totals
        self._copier = context.copier
        self._transport = context.transport
        self._blocks_per_segment = max(1, engine.cache.segment_bytes // engine.cache.block_bytes)
        self._transfers: dict[Sequence, _Transfer] = {}
        self._unacked: Counter[str] = Counter()
        """How many segments are on their way to each address."""
        self._last_ack_time = 0.0

    def prefill_for(self, sequence: Sequence, offer: Prefill) -> Accepted | Failed:
        """Queues a job's prefill, and begins its transfer with whatever the prefix cache already has."""
        job, ticket, scheduler = offer.job, offer.ticket, self._scheduler
        if differences := self._engine.fingerprint.differences(ticket.fingerprint):
            return Failed(job.id, f"the two workers differ in {', '.join(differences)}")
        if not 0 <= ticket.held_tokens < len(sequence.tokens):
            return Failed(job.id, "the ticket is for another job")
        if not job.is_probe:
            scheduler.enqueue_prompt(sequence)
        elif scheduler.reserve(sequence):  # A job from /transfer_probe has its blocks sent uncomputed.
            scheduler.mark_computed(sequence, len(sequence.tokens))
            sequence.append(Sample(0))
        else:
            return Failed(job.id, "it has no room for the probe")
        self._transfers[sequence] = _Transfer(ticket, ticket.held_tokens // scheduler.block_size)
        self._send_ready_blocks(sequence)
        return Accepted(job.id)

    def after_commit(self, step: StepResult, tokens: list[tuple[Sequence, Token]]) -> None:
        if not self._transfers:
            return
        for sequence, _ in tokens:
            if sequence in self._transfers:  # The decode worker generates the rest of its tokens.
                self._scheduler.pause(sequence)
        for chunk in step.chunks:
            if chunk.sequence in self._transfers:
                self._send_ready_blocks(chunk.sequence)

    def on_ended(self, sequence: Sequence) -> None:
        self._transfers.pop(sequence, None)

    def _send_ready_blocks(self, sequence: Sequence) -> None:
        """Sends computed blocks as far as the window allows. A partly filled block waits for the first token."""
        scheduler, transfer, token = self._scheduler, self._transfers[sequence], sequence.last_token
        address = transfer.ticket.address
        ready = scheduler.blocks_for(sequence.num_computed) if token else sequence.num_computed // scheduler.block_size
        while transfer.next_block < ready and self._unacked[address] < MAX_UNACKED_SEGMENTS:
            first = transfer.next_block
            end = transfer.next_block = min(ready, first + self._blocks_per_segment)
            self._unacked[address] += 1
            segment = Segment(transfer.ticket.secret, first, end - first, token if end == ready else None)
            send = partial(self._send, sequence, address, segment)
            self._copier.read(sequence.blocks[first:end], self._transport.on_device(address), send)

    def _send(self, sequence: Sequence, address: str, segment: Segment, payload: Payload) -> None:
        if sequence not in self._transfers:  # The job ended while its blocks were being copied.
            self._free_window_slot(address)
            return
        self._totals.kv_bytes_sent += len(payload)
        self._stats.record_kv_sent(sequence, len(payload))
        on_ack = partial(self._on_ack, sequence, address, segment, time.monotonic())
        self._transport.send(address, segment, payload, on_ack)

    def _on_ack(self, sequence: Sequence, address: str, segment: Segment, sent_at: float, refusal: str | None) -> None:
        if refusal is None:
            # Segments overlap, so each is charged only for the time since the acknowledgement before its own.
            now = time.monotonic()
            seconds = now - max(sent_at, self._last_ack_time)
            self._last_ack_time = now
            self.transfer_time.observe(segment.num_blocks * self._scheduler.block_size, seconds)
            self._totals.kv_send_seconds += seconds
        if sequence in self._transfers:
            if refusal:
                self._jobs.fail(sequence, refusal)
            elif segment.token:
                self._jobs.end(sequence)
        self._free_window_slot(address)

    def _free_window_slot(self, address: str) -> None:
        """Gives a free slot of a receiver's window to the oldest transfer that can use it."""
        self._unacked -= Counter([address])
        for sequence, transfer in self._transfers.items():
            if transfer.ticket.address == address:
                self._send_ready_blocks(sequence)
