"""Drives an engine directly, with no sockets."""

import random

import torch

from engine.host import CoreShare
from engine.loading import Place, load_engine
from engine.sequence import Sequence
from engine.settings import EngineSettings
from engine.weights import Weights
from protocol.jobs import Job, Sampling
from protocol.orders import Source
from tests.support.tiny_models import VOCAB_SIZE


def load(folder, cores=None, **settings):
    place = Place(cores or CoreShare.alone(2), torch.device("cuda:0" if settings.get("device") == "cuda" else "cpu"))
    return load_engine(folder, EngineSettings(**{"kv_cache_tokens": 4096} | settings), place, Weights(folder))


def random_tokens(count, seed):
    return random.Random(seed).choices(range(2, VOCAB_SIZE), k=count)


def job(prompt, max_tokens=12, id="job", **sampling):
    return Job(id, prompt, Sampling(**{"seed": 7, "max_tokens": max_tokens, "logprobs": 3} | sampling))


def generate(engine, jobs, prefill_tokens=10_000):
    """The samples of each job; for a beam search, those of each of its answers."""
    scheduler = engine.scheduler
    samples = {Sequence(each, engine.fingerprint): [] for each in jobs}
    for sequence in samples:
        sequence.steering = engine.steer(sequence.job) if sequence.job.is_steered else None
        scheduler.enqueue(sequence)
    while (chunks := scheduler.schedule(prefill_tokens)) or engine.pipeline.busy:
        step = engine.pipeline.advance(chunks)
        for sequence, token in scheduler.commit(step.chunks, step.samples) if step else ():
            samples[sequence].append(token.sample)
            if token.finish:
                scheduler.remove(sequence)
        for sequence in [each for each in scheduler.running if each.search and each.search.best]:
            samples[sequence] = sequence.search.best
            scheduler.remove(sequence)
    assert len(scheduler) == scheduler.pool.num_held == 0
    return list(samples.values())


def add_adapter(engine, folder):
    """Gives its digest."""
    engine.holder.add_adapter(adapter := engine.holder.read_adapter(Source(str(folder))))
    return adapter.digest
