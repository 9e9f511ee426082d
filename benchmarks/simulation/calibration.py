"""Times a real engine's steps, of all shapes, for a profile."""

import secrets
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

from baton.benchmarks.simulation.profile import Profile, Work, fit
from baton.engine.core.sequence import Sequence
from baton.engine.engine import Engine
from baton.protocol.jobs import Job, SamplingParams

ROUNDS = 3
LONGEST_CONTEXT = 8192


class Shape(NamedTuple):
    sequences: int
    tokens: int
    """Of each sequence."""
    context: int
    """What each has before those."""


def shapes(engine: Engine) -> list[Shape]:
    scheduler = engine.scheduler
    streams, most = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens), scheduler.max_num_batched_tokens
    sizes = [(count, 1) for count in _doubling(streams)] + [(1, count) for count in _doubling(most)[2:]]
    fitting = set()
    for sequences, tokens in sizes:
        room = min(engine.max_model_len - 1, scheduler.pool.num_blocks // sequences * scheduler.block_size) - tokens
        contexts = 32, 512, LONGEST_CONTEXT // min(sequences, 4)
        fitting |= {Shape(sequences, tokens, min(context, room)) for context in contexts if room >= 0}
    return sorted(fitting)


def _doubling(most: int) -> list[int]:
    return [2**power for power in range((most - 1).bit_length())] + [most]


def time_steps(engine: Engine, wanted: list[Shape]) -> Iterator[tuple[Work, float]]:
    """Every shape once, `ROUNDS` times over. A passing disturbance then spoils only one time of each."""
    blocks = max(n * engine.scheduler.blocks_for(tokens + context) for n, tokens, context in wanted)
    zeroes = memoryview(bytearray(engine.cache.block_bytes))
    for block in range(blocks):  # memory that was never written is read faster than real KV
        engine.cache.write([block], zeroes)
    for shape in wanted * ROUNDS:
        yield _time_step(engine, shape)


def _time_step(engine: Engine, shape: Shape) -> tuple[Work, float]:
    scheduler, overlap, sequences = engine.scheduler, engine.overlap, []
    for number in range(shape.sequences):
        prompt = [(number + n) % engine.text.vocab_size for n in range(shape.context + shape.tokens)]
        job = Job("", prompt, SamplingParams(number, 1, top_k=40), cache_salt=secrets.token_hex(8), is_probe=True)
        sequences.append(sequence := Sequence(job, engine.fingerprint))
        scheduler.reserve(sequence)
        scheduler.mark_computed(sequence, shape.context)
        scheduler.start(sequence)
    began = time.perf_counter()
    chunks = scheduler.schedule(shape.tokens)
    scheduler.commit(chunks, overlap.launch(chunks)())
    seconds = time.perf_counter() - began
    for sequence in sequences:
        scheduler.remove(sequence)
    return Work.of(chunks), seconds


def profile_of(engine: Engine, model: str, timed: list[tuple[Work, float]]) -> tuple[Profile, list[float]]:
    """Also the relative error of the fit at each shape."""
    steps = [(work, statistics.median(s for each, s in timed if each == work)) for work in dict(timed)]
    scheduler, timing = engine.scheduler, fit(steps)
    profile = Profile(
        model=model,
        timing=timing,
        kv_cache_tokens=scheduler.pool.num_blocks * scheduler.block_size,
        kv_bytes_per_token=engine.cache.block_bytes // scheduler.block_size,
        max_model_len=engine.max_model_len,
        max_num_seqs=scheduler.max_num_seqs,
        max_num_batched_tokens=scheduler.max_num_batched_tokens,
        block_size=scheduler.block_size,
    )
    return profile, [abs(timing.seconds(work) / seconds - 1) for work, seconds in steps]
