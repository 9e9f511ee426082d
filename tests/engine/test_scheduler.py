"""The scheduler and block pool, with a model that stores each token's whole history as its "KV"."""

import random

import pytest

from baton.engine.core.block_pool import BlockPool
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.executor.overlap import OverlapExecutor
from baton.protocol.jobs import Job, Sample, SamplingParams
from baton.protocol.workers import Fingerprint

BLOCK = 4
FINGERPRINT = Fingerprint("w", "d", "t", "k", "l", BLOCK)


def next_token(history):
    return hash(tuple(history)) % 3


def sequence_of(prompt, max_tokens=4, **fields):
    return Sequence(Job("job", list(prompt), SamplingParams(0, max_tokens), **fields), FINGERPRINT)


class Model:
    def __init__(self):
        self.memory = {}
        self.histories = {}  # as a device knows them: with a token that the scheduler has yet to hear of

    def write(self, sequence, start, end):
        for position in range(start, end):
            self.memory[sequence.blocks[position // BLOCK], position % BLOCK] = self.expected(sequence, position)

    def expected(self, sequence, position):
        history = max(sequence.tokens, self.histories.get(sequence, []), key=len)
        assert position < len(history)
        return sequence.job.cache_salt, history[: position + 1]

    def run(self, chunks):
        samples = iter(self.run_known(chunks))
        return [each for chunk in chunks if chunk.samples for each in (next(samples), *self.run_draft(chunk))]

    def run_draft(self, chunk):
        sequence, history = chunk.sequence, chunk.sequence.tokens[: chunk.end]
        for position, token in enumerate(chunk.draft, chunk.end):
            history = [*history, token]
            self.memory[sequence.blocks[position // BLOCK], position % BLOCK] = sequence.job.cache_salt, history
            yield Sample(next_token(history))

    def run_known(self, chunks):
        for chunk in chunks:
            self.write(chunk.sequence, chunk.start, chunk.end)
        for sequence, _, end, *_ in chunks:
            for position in range(end):
                stored = self.memory[sequence.blocks[position // BLOCK], position % BLOCK]
                assert stored == self.expected(sequence, position), "a sequence read KV that is not its own"
        known = {sequence: self.expected(sequence, end - 1)[1] for sequence, _, end, samples, *_ in chunks if samples}
        self.histories = {sequence: [*history, next_token(history)] for sequence, history in known.items()}
        return [Sample(history[-1]) for history in self.histories.values()]


class Trial:
    """Random arrivals, hand-offs and cancels, also in the middle of steps, on a pool that is too small."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.scheduler = Scheduler(BlockPool(rng.randint(10, 24)), BLOCK, rng.randint(1, 8), rng.randint(1, 20))
        self.scheduler.room_to_grow = rng.choice([0, 4])
        self.scheduler.on_revoked = self.end
        self.scheduler.max_draft = 0 if seed % 4 else 5
        self.model = Model()
        self.overlap, self.launched = OverlapExecutor(self.launch, overlaps=seed % 2), []
        self.stems = [rng.choices(range(3), k=16) for _ in range(3)]
        self.live, self.ticketed, self.finished, self.hits = [], [], 0, 0

    def disturb(self):
        rng, scheduler = self.random, self.scheduler
        if rng.random() < 0.2:
            prompt = rng.choice(self.stems)[: rng.randint(0, 16)] + rng.choices(range(3), k=rng.randint(1, 4))
            sequence = sequence_of(
                prompt, rng.randint(1, 20), cache_salt=rng.choice("ab"), recovered=rng.random() < 0.2
            )
            self.live.append(sequence)
            if rng.random() < 0.4 and scheduler.reserve(sequence):
                self.ticketed.append(sequence)
            else:
                scheduler.enqueue(sequence)
        if self.live and rng.random() < 0.04:
            self.end(rng.choice(self.live))
        if self.ticketed and rng.random() < 0.3:
            self.hand_over()

    def hand_over(self):
        sequence = self.ticketed.pop(0)
        self.model.write(sequence, sequence.num_computed, len(sequence.tokens))
        self.scheduler.mark_computed(sequence, len(sequence.tokens))
        self.scheduler.start(sequence)
        self.took(sequence, sequence.append(Sample(next_token(sequence.tokens))))

    def took(self, sequence, token):
        assert sequence in self.live
        assert token.sample.token_id == next_token(sequence.tokens[: len(sequence.job.prompt) + token.position])
        if token.finish:
            assert sequence.next_position == sequence.job.sampling.max_tokens
            self.finished += 1
            self.hits += token.cached_tokens
            self.end(sequence)

    def end(self, sequence):
        self.live.remove(sequence)
        if sequence in self.ticketed:
            self.ticketed.remove(sequence)
        self.scheduler.remove(sequence)

    def launch(self, chunks):
        """A step reads and writes its blocks only when it is waited for, which is as late as can be."""
        self.launched = chunks
        return lambda: self.model.run(chunks)

    def step(self, meanwhile):
        scheduler = self.scheduler
        chunks = scheduler.schedule(self.random.randint(1, 20))
        assert chunks or self.overlap.busy or self.ticketed or not self.live, "stalled"
        assert sum(chunk.end - chunk.start + len(chunk.draft) for chunk in chunks) <= scheduler.max_num_batched_tokens
        assert sum(1 + len(chunk.draft) for chunk in chunks) <= scheduler.max_num_seqs
        meanwhile()
        step = self.overlap.advance(chunks)
        meanwhile()
        for sequence, token in scheduler.commit(step.chunks, step.samples) if step else ():
            self.took(sequence, token)
        assert len(scheduler) == len(self.live)
        holders = self.live + [chunk.sequence for chunk in self.launched if self.overlap.busy]
        assert scheduler.pool.num_held == len({block for sequence in holders for block in sequence.blocks})


def test_random_traffic_never_leaks_stalls_or_mixes_kv():
    trials = [Trial(seed) for seed in range(200)]
    for trial in trials:
        for _ in range(120):
            trial.step(trial.disturb)
        while trial.ticketed:
            trial.hand_over()
        for _ in range(3000):
            if trial.live or trial.overlap.busy:
                trial.step(lambda: None)
        assert not trial.live
        assert trial.scheduler.pool.num_held == 0
    assert sum(trial.scheduler.preemptions for trial in trials) > 500
    assert sum(trial.finished for trial in trials) > 5000
    assert sum(trial.scheduler.draft_tokens_accepted for trial in trials) > 200
    assert sum(trial.hits for trial in trials) > 5000


def finish(scheduler, sequence):
    scheduler.enqueue(sequence)
    while chunks := scheduler.schedule(100):
        for each, token in scheduler.commit(chunks, [Sample(0) for chunk in chunks if chunk.samples]):
            if token.finish:
                scheduler.remove(each)
    return sequence.cached_tokens


def test_the_least_recently_used_prefix_is_evicted_from_its_tail():
    scheduler = Scheduler(BlockPool(7), BLOCK, 4, 100)
    old, recent = [1] * 9, [2] * 9
    assert [finish(scheduler, sequence_of(prompt, 1)) for prompt in (recent, old, recent)] == [0, 0, 8]
    finish(scheduler, sequence_of([3] * 13, 1))  # needs one block more than are blank
    assert [finish(scheduler, sequence_of(prompt, 1)) for prompt in (recent, old)] == [8, 4]


@pytest.mark.parametrize(("salt", "cached"), [("a", 4), ("b", 0)])
def test_the_last_token_is_always_computed_and_salts_keep_caches_apart(salt, cached):
    scheduler = Scheduler(BlockPool(8), BLOCK, 4, 100)
    finish(scheduler, sequence_of([1] * 8, cache_salt="a"))
    assert finish(scheduler, sequence_of([1] * 8, cache_salt=salt)) == cached


def test_a_probe_leaves_nothing_in_the_cache():
    scheduler = Scheduler(BlockPool(8), BLOCK, 4, 100)
    finish(scheduler, sequence_of([1] * 9, 1, is_probe=True))
    assert [finish(scheduler, sequence_of([1] * 9)) for _ in range(2)] == [0, 8]


def test_a_long_prompt_shares_every_step_with_the_streams():
    scheduler = Scheduler(BlockPool(100), BLOCK, 4, 100)
    stream, long = sequence_of([1], 50), sequence_of([2] * 30)
    scheduler.enqueue(stream)
    scheduler.enqueue(long)
    steps = []
    for _ in range(3):
        chunks = scheduler.schedule(10)
        steps.append([(chunk.sequence, chunk.end - chunk.start) for chunk in chunks])
        scheduler.commit(chunks, [Sample(0) for chunk in chunks if chunk.samples])
    assert steps == [[(stream, 1), (long, 10)]] * 3


def test_a_stream_takes_blocks_from_a_younger_ticket_and_never_waits_for_it():
    scheduler, revoked = Scheduler(BlockPool(6), BLOCK, 4, 100), []
    scheduler.on_revoked = revoked.append
    stream, newcomer = sequence_of([1] * 4, 12), sequence_of([2] * 20)
    assert scheduler.reserve(stream)
    assert scheduler.reserve(newcomer)
    scheduler.start(stream)
    for _ in range(12):
        assert len(scheduler.commit(scheduler.schedule(100), [Sample(0)])) == 1
    assert (revoked, newcomer.blocks) == ([newcomer], [])


def test_a_recovered_stream_is_computed_before_an_earlier_long_prompt():
    scheduler = Scheduler(BlockPool(100), BLOCK, 4, 10)
    long, recovered = sequence_of([1] * 100), sequence_of([2] * 6, recovered=True)
    scheduler.enqueue(long)
    scheduler.commit(scheduler.schedule(10), [])
    scheduler.enqueue(recovered)
    assert [(chunk.sequence, chunk.end - chunk.start) for chunk in scheduler.schedule(10)] == [
        (recovered, 6),
        (long, 4),
    ]
