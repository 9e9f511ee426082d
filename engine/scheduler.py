"""Decides what each step computes. It knows no model, socket or clock.

A sequence is *waiting* (no blocks), *reserved* (blocks, but not stepped: its KV is arriving or
leaving), or *running*. Steps go `schedule`, run, `commit`; any other method may be called between.
"""

from bisect import insort
from collections.abc import Callable
from collections.abc import Sequence as ListOf
from typing import NamedTuple

from engine.block_pool import BlockPool
from engine.sequence import Sequence
from protocol.jobs import Sample, Token


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    """Whether it reaches the last known token, and so yields the next."""


class Scheduler:
    def __init__(self, pool: BlockPool, block_size: int, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self.pool = pool
        self.block_size = block_size
        self.max_num_seqs = max_num_seqs
        self.max_num_batched_tokens = max_num_batched_tokens
        self.room_to_grow = 0
        """Tokens beyond the known ones that a reservation covers."""
        self.on_revoked: Callable[[Sequence], None] = lambda _sequence: None
        """Hears of a reserved sequence that was removed, to give its blocks to a senior one."""
        self.waiting: list[Sequence] = []
        self.reserved: set[Sequence] = set()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._in_step: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self.waiting) + len(self.reserved) + len(self.running)

    @property
    def queued_tokens(self) -> int:
        """Prompt tokens that are still to be computed here."""
        return sum(s.num_uncomputed for s in (*self.waiting, *self.running) if s.num_uncomputed > 1)

    def enqueue(self, sequence: Sequence) -> None:
        """Run the sequence once there are blocks for it."""
        insort(self.waiting, sequence, key=_seniority)

    def reserve(self, sequence: Sequence) -> bool:
        """Hold its cached prefix and blocks for the rest, if there is room now."""
        if len(self.reserved) + len(self.running) >= self.max_num_seqs:
            return False
        # The last token is always computed, since its logits are not cached.
        reusable = (len(sequence.tokens) - 1) // self.block_size
        cached = self.pool.find_prefix(sequence.hashes[i] for i in range(reusable))
        wanted = self.blocks_for(min(len(sequence.tokens) + self.room_to_grow, sequence.max_computed))
        if (blocks := self.pool.take(cached, wanted - len(cached))) is None:
            return False
        sequence.blocks = blocks
        sequence.num_computed = len(cached) * self.block_size
        if sequence.last_token is None:
            sequence.cached_tokens = sequence.num_computed
        self.reserved.add(sequence)
        return True

    def start(self, sequence: Sequence) -> None:
        """Reserved to running."""
        self.reserved.remove(sequence)
        insort(self.running, sequence, key=_seniority)

    def pause(self, sequence: Sequence) -> None:
        """Running to reserved."""
        self.running.remove(sequence)
        self.reserved.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence in any state. A step that is using its blocks keeps them until `commit`."""
        self.reserved.discard(sequence)
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
        if sequence in self._in_step:
            self._in_step.remove(sequence)
        else:
            self._release(sequence)

    def schedule(self, prefill_tokens: int) -> list[Chunk]:
        """The next step: a token for each decoding sequence, then at most `prefill_tokens` of prompts."""
        self._grow()
        while self.waiting and self.reserve(self.waiting[0]):
            self.start(self.waiting.pop(0))
        decoding = [s for s in self.running if s.num_uncomputed == 1][: self.max_num_batched_tokens]
        chunks = [Chunk(s, s.num_computed, len(s.tokens), True) for s in decoding]
        budget = min(prefill_tokens, self.max_num_batched_tokens - len(chunks))
        for sequence in self.running:
            if sequence.num_uncomputed == 1 or budget <= 0:
                continue
            end = min(len(sequence.tokens), sequence.num_computed + budget)
            chunks.append(Chunk(sequence, sequence.num_computed, end, end == len(sequence.tokens)))
            budget -= end - sequence.num_computed
        self._in_step = {chunk.sequence for chunk in chunks}
        return chunks

    def commit(self, chunks: list[Chunk], samples: ListOf[Sample]) -> list[tuple[Sequence, Token]]:
        """Record a finished step, which gave one sample for each chunk that `samples`."""
        kept, self._in_step = self._in_step, set()
        for chunk in chunks:
            self.mark_computed(chunk.sequence, chunk.end)
            if chunk.sequence not in kept:
                self._release(chunk.sequence)
        sampled = zip((chunk.sequence for chunk in chunks if chunk.samples), samples, strict=True)
        return [(sequence, sequence.append(sample)) for sequence, sample in sampled if sequence in kept]

    def mark_computed(self, sequence: Sequence, num_computed: int) -> None:
        """The blocks now hold this many tokens in every layer; the full ones join the prefix cache."""
        for index in range(sequence.num_computed // self.block_size, num_computed // self.block_size):
            self.pool.publish(sequence.blocks[index], sequence.hashes[index])
        sequence.num_computed = num_computed

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _grow(self) -> None:
        """Give a block to each sequence that has filled its last, at the cost of the most junior."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if len(sequence.tokens) <= len(sequence.blocks) * self.block_size:
                index += 1
            elif blocks := self.pool.take([], 1):
                sequence.blocks += blocks
            else:
                self._preempt(max([self.running[-1], *self.reserved], key=_seniority))

    def _preempt(self, victim: Sequence) -> None:
        self.preemptions += 1
        was_reserved = victim in self.reserved
        self.remove(victim)
        if was_reserved:
            self.on_revoked(victim)
        else:
            self.enqueue(victim)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.num_computed = 0


def _seniority(sequence: Sequence) -> tuple[bool, int]:
    """Lowest first: streams that have been interrupted once already, then in order of arrival."""
    return not sequence.job.recovered, sequence.arrival
