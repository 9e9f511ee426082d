"""Decides what each step computes. It knows no model, socket or clock.

A sequence is *waiting* (no blocks), *reserved* (blocks, but not stepped: its KV is arriving or
leaving), or *running*. Steps go `schedule`, run, `commit`; any other method may be called between,
and the next step may be scheduled before the last is committed.
"""

from bisect import insort
from collections.abc import Callable
from collections.abc import Sequence as ListOf
from typing import NamedTuple

from baton.engine.core.beam_search import Beam, BeamSearch
from baton.engine.core.block_pool import BlockPool
from baton.engine.core.sequence import Sequence
from baton.protocol.jobs import Sample, Token

FREE_ROWS = 4
"""A step costs what its rows do, and about as much as this many more for reading the weights."""


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    """Whether it reaches the last known token, and so yields the next."""
    draft: tuple[int, ...] = ()
    """Guesses at the tokens from `end` on. They are computed too, and each yields the one after it."""
    beam: Beam | None = None
    """If so, the token and the blocks are this one's, of the sequence's beams."""

    @property
    def num_rows(self) -> int:
        return self.end - self.start + len(self.draft)

    @property
    def sampled(self) -> range:
        """The places in the sequence for which it samples a token."""
        return range(self.end, self.end + self.samples + len(self.draft))

    @property
    def scored(self) -> list[int]:
        """The prompt tokens whose logprobs its rows give, until the step is committed."""
        return self.sequence.job.prompt[self.start + 1 : self.end + 1] if self.sequence.scores_prompt else []


class Scheduler:
    def __init__(self, pool: BlockPool, block_size: int, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self.pool = pool
        self.block_size = block_size
        self.max_num_seqs = max_num_seqs
        self.max_num_batched_tokens = max_num_batched_tokens
        self.room_to_grow = 0
        """Tokens beyond the known ones that a reservation covers."""
        self.max_draft = 0
        """How many tokens may be guessed ahead for a sequence. It must be 0 if steps overlap."""
        self.on_revoked: Callable[[Sequence], None] = lambda _sequence: None
        """Hears of a reserved sequence that was removed, to give its blocks to a senior one."""
        self.waiting: list[Sequence] = []
        self.reserved: set[Sequence] = set()
        self.running: list[Sequence] = []
        self.preemptions = self.draft_tokens = self.draft_tokens_accepted = 0
        self._in_steps: dict[Sequence, int] = {}
        self._leaving: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self.waiting) + len(self.reserved) + len(self.running)

    @property
    def queued_tokens(self) -> int:
        """Prompt tokens that are still to be computed here, and that do not wait for a picture's embeddings."""
        prompts = (s for s in (*self.waiting, *self.running) if len(s.tokens) > s.num_computed + 1)
        return sum(s.num_uncomputed for s in prompts if not (s.job.mm_items and s.blocks and s.missing_mm_items()))

    def enqueue(self, sequence: Sequence) -> None:
        """Run the sequence once there are blocks for it."""
        insort(self.waiting, sequence, key=_seniority)

    def enqueue_prompt(self, sequence: Sequence) -> None:
        """Only the known tokens are computed here, for another worker to go on from."""
        sequence.max_computed = len(sequence.tokens)
        # Reserved now if possible, so that a cached prefix neither counts as queued work nor gets evicted.
        if (sequence.job.recovered or not self.waiting) and self.reserve(sequence):
            self.start(sequence)
        else:
            self.enqueue(sequence)

    def take_over(self, sequence: Sequence, token: Token) -> Token:
        """A reserved sequence has been given all its KV, and the token that follows."""
        self.mark_computed(sequence, len(sequence.tokens))
        sequence.cached_tokens = token.cached_tokens
        self.start(sequence)
        return sequence.append(token.sample)

    def reserve(self, sequence: Sequence) -> bool:
        """Hold its cached prefix and blocks for the rest, if there is room now."""
        if len(self.reserved) + len(self.running) >= self.max_num_seqs:
            return False
        # The last token is always computed, since its logits are not cached.
        reusable = 0 if sequence.scores_prompt else (len(sequence.tokens) - 1) // self.block_size
        cached = self.pool.find_prefix(sequence.hashes[i] for i in range(reusable))
        wanted = self.blocks_for(min(len(sequence.tokens) + self.room_to_grow, sequence.max_computed))
        if (blocks := self.pool.take(cached, wanted - len(cached))) is None:
            return False
        sequence.blocks = blocks
        sequence.num_computed = sequence.num_launched = len(cached) * self.block_size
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
        if sequence in self._in_steps:
            self._leaving.add(sequence)
        else:
            self._release(sequence)

    def schedule(self, prefill_tokens: int) -> list[Chunk]:
        """The next step: a token for each decoding sequence, then at most `prefill_tokens` of prompts."""
        if not self._grow():
            return []
        while self.waiting and self.reserve(self.waiting[0]):
            self.start(self.waiting.pop(0))
        due = [(sequence, sequence.num_due) for sequence in self.running]
        decoding = [sequence for sequence, count in due if count == 1][: self.max_num_batched_tokens]
        chunks = [Chunk(s, s.num_launched, s.num_launched + 1, True) for s in decoding]
        # A step has room for as many rows of logits as there can be sequences. A scored token takes one.
        spare_outputs = self.max_num_seqs - len(self.running)
        for sequence in self.running:
            if (search := sequence.search) and search.due:  # a beam that gets no row now gets one in the next step
                taken = min(len(search.due), 1 + spare_outputs, self.max_num_batched_tokens - len(chunks))
                spare_outputs -= max(0, taken - 1)
                for beam in [search.due.pop(0) for _ in range(taken)]:
                    chunks.append(Chunk(sequence, (at := search.position(beam)), at + 1, True, beam=beam))
        budget = min(prefill_tokens, self.max_num_batched_tokens - len(chunks))
        for sequence, count in due:
            if count > 1 and budget > 0:
                start, taken = sequence.num_launched, min(count, budget)
                if sequence.scores_prompt and sequence.job.sampling.prompt_logprobs is not None:
                    taken = min(taken, 1 + spare_outputs)
                    spare_outputs -= taken - 1
                chunks.append(Chunk(sequence, start, start + taken, taken == count))
                budget -= taken
        if self.max_draft and len(chunks) == len(decoding):  # a prompt would have more use for the rows
            chunks = self._with_drafts(chunks)
        for chunk in chunks:
            if not chunk.beam:
                chunk.sequence.num_launched = chunk.end
            self._in_steps[chunk.sequence] = self._in_steps.get(chunk.sequence, 0) + 1
        is_in_order = len(chunks) == len(decoding) and not any(sequence.job.adapter for sequence in decoding)
        return chunks if is_in_order else sorted(chunks, key=_place_in_step)

    def _with_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """A guess gets a row if it is likely to give more tokens for its time than the step does without it."""
        least_chance = len(chunks) / (len(chunks) + FREE_ROWS)
        spare_rows = min(self.max_num_seqs, self.max_num_batched_tokens) - len(chunks)
        drafted = []
        for chunk in chunks:
            sequence, draft = chunk.sequence, tuple[int, ...]()
            if sequence.lookup and (most := min(self.max_draft, spare_rows, sequence.max_computed - chunk.end)) > 0:
                draft = sequence.lookup.draft(most, least_chance)
                if (missing := self.blocks_for(chunk.end + len(draft)) - len(sequence.blocks)) > 0:
                    sequence.blocks += self.pool.take([], missing) or []
                    draft = draft[: len(sequence.blocks) * self.block_size - chunk.end]
                spare_rows -= len(draft)
            drafted.append(chunk._replace(draft=draft) if draft else chunk)
        return drafted

    def commit(self, chunks: list[Chunk], samples: ListOf[Sample]) -> list[tuple[Sequence, Token]]:
        """Record the oldest running step, which gave a sample for each place `sampled`, and then any scores."""
        tokens: list[tuple[Sequence, Token]] = []
        row = 0
        for sequence, _, end, is_sampled, draft, beam in chunks:
            accepted = 0
            if beam and sequence.search:
                sequence.search.record(beam, samples[row])
            elif is_sampled and sequence not in self._leaving:
                tokens.append((sequence, token := sequence.append(samples[row])))
                # What was sampled after a wrong guess is dropped, and the next step overwrites that KV.
                while accepted < len(draft) and token.sample.token_id == draft[accepted] and not token.finish:
                    accepted += 1
                    tokens.append((sequence, token := sequence.append(samples[row + accepted])))
                if draft:
                    for counts in (self, sequence):
                        counts.draft_tokens += len(draft)
                        counts.draft_tokens_accepted += accepted
            row += is_sampled + len(draft)
            # A leaver may not have taken its last token.
            known = len(sequence.tokens)
            self.mark_computed(sequence, end + accepted if end + accepted < known else known)
            if (later_steps := self._in_steps.pop(sequence) - 1) > 0:
                self._in_steps[sequence] = later_steps
            elif sequence in self._leaving:
                self._leaving.remove(sequence)
                self._release(sequence)
        return tokens

    def mark_computed(self, sequence: Sequence, num_computed: int) -> None:
        """The blocks now hold this many tokens in every layer; the full ones join the prefix cache."""
        was_full, is_full = sequence.num_computed // self.block_size, num_computed // self.block_size
        if was_full < is_full and not sequence.job.is_probe:
            for index in range(was_full, is_full):
                self.pool.publish(sequence.blocks[index], sequence.hashes[index])
        sequence.num_computed = num_computed
        if sequence.num_launched < num_computed:
            sequence.num_launched = num_computed

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _grow(self) -> bool:
        """Give a block to each sequence that has filled its last, at the cost of the most junior.

        False if that has to wait, because a running step keeps its blocks.
        """
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            room = len(sequence.blocks) * self.block_size
            # A running step may add a token to the known ones. Most sequences have room even for that.
            fits = len(sequence.tokens) < room or sequence.num_launched + sequence.num_due <= room
            if fits and (sequence.search is None or sequence.search.house(sequence.blocks)):
                index += 1
            elif blocks := self.pool.take([], 1):
                sequence.blocks += blocks
            elif self._in_steps:
                return False
            else:
                self._preempt(max([self.running[-1], *self.reserved], key=_seniority))
        return True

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
        sequence.num_computed = sequence.num_launched = 0
        if sequence.search:  # it starts again from the prompt
            sequence.search = BeamSearch(sequence.job, self.block_size)


def _place_in_step(chunk: Chunk) -> tuple[bool, str]:
    """Single tokens go first, for a GPU's decode kernel. Neighbouring rows share one pass over their adapter."""
    return chunk.end - chunk.start > 1, chunk.sequence.job.adapter


def _seniority(sequence: Sequence) -> tuple[bool, int]:
    """Lowest first: streams that have been interrupted once already, then in order of arrival."""
    return not sequence.job.recovered, sequence.arrival
