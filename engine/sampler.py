"""Turns a step's logits into tokens, where the logits are. The host gets one copy of the results."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from engine.device import download, upload
from engine.kernels.sampling import Draw, Sampler
from engine.logits_processing import process_logits
from engine.scheduler import Chunk
from protocol.jobs import Job, Sample

_COLDEST = 1e-5
_ALTERNATIVES = 20
"""This many are always found, or the order of ties would depend on what others in the batch ask for."""


def noise_key(seed: int, choice: int, position: int) -> int:
    """The source of one token's randomness. Any worker can work it out again, with no state to carry."""
    return xxh3_64_intdigest(b"%d %d %d" % (seed, choice, position))


def sample(logits: torch.Tensor, chunks: list[Chunk], sampler: Sampler) -> Callable[[], list[Sample]]:
    """Launches the work, and gives a function that waits for a sample of each row. No row affects another.

    The rows are those of the places that are sampled, and then those of the prompt tokens that get logprobs.
    The samples are of those places, and then of all prompt tokens that are scored.
    """
    sampled = [(chunk.sequence, place) for chunk in chunks for place in chunk.sampled]
    rated = [chunk for chunk in chunks if chunk.sequence.job.sampling.prompt_logprobs is not None]
    given = [token_id for chunk in rated for token_id in chunk.scored]
    wanted = [sequence.job.sampling.logprobs for sequence, _ in sampled]
    wanted += [chunk.sequence.job.sampling.prompt_logprobs for chunk in rated for _ in chunk.scored]
    scored = [row for row, count in enumerate(wanted) if count is not None]
    width = min(logits.shape[1], max([_ALTERNATIVES, *filter(None, wanted)]))

    draws = [_draw(sequence.job, place) for sequence, place in sampled]
    results = logits[:0, 0]
    if sampled:
        results = sampler.sample(process_logits(logits[: len(sampled)], sampled, sampler), draws)
    if given:
        results = torch.cat([results.long(), upload(np.array(given), logits.device)])
    if scored:
        rows = upload(np.array(scored), logits.device)
        results = torch.cat([results.float(), _scores(logits[rows], results[rows].long(), width).flatten()])
    arrived = download(results)
    prompts = [(chunk, chunk.scored) for chunk in chunks if chunk.sequence.scores_prompt]

    @cache
    def samples() -> list[Sample]:
        numbers = arrived().tolist()
        chosen = [Sample(int(token_id)) for token_id in numbers[: len(wanted)]]
        for row, at in zip(scored, range(len(wanted), len(numbers), 2 + 2 * width), strict=True):
            logprob, rank, *best = numbers[at : at + 2 + 2 * width]
            alternatives = zip(map(int, best[:width][: wanted[row]]), best[width:], strict=False)
            chosen[row] = Sample(chosen[row].token_id, logprob, tuple(alternatives), int(rank))
        scores = iter(chosen[len(sampled) :])
        del chosen[len(sampled) :]
        for chunk, token_ids in prompts:
            has_rows = chunk.sequence.job.sampling.prompt_logprobs is not None
            chosen += [next(scores) if has_rows else Sample(token_id) for token_id in token_ids]
        return chosen

    return samples


def _draw(job: Job, place: int) -> Draw:
    sampling = job.sampling
    temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0.0
    key = noise_key(sampling.seed, sampling.choice, place - len(job.prompt))
    return Draw(key, temperature, sampling.top_p, sampling.top_k, sampling.min_p)


def _scores(logits: torch.Tensor, token_ids: torch.Tensor, width: int) -> torch.Tensor:
    """For each row: its token's logprob and rank, the best ids, and their logprobs. float32 holds any id exactly."""
    logprobs = logits.float().log_softmax(1).nan_to_num_(nan=-9999.0, neginf=-9999.0)  # JSON has neither
    own, best = logprobs.gather(1, token_ids[:, None]), logprobs.topk(width)
    rank = 1 + (logprobs > own).sum(1, keepdim=True)
    return torch.cat([own, rank.float(), best.indices.float(), best.values], dim=1)
