"""Turns a step's logits into tokens, where the logits are. The host gets one copy of the results."""

from collections.abc import Callable
from hashlib import blake2b

import numpy as np
import torch

from engine.device import download, upload
from engine.kernels.interface import Draw
from engine.scheduler import Chunk
from protocol.jobs import Sample

_COLDEST = 1e-5
_ALTERNATIVES = 20
"""This many are always found, or the order of ties would depend on what others in the batch ask for."""


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that any worker can work out again, with no state to carry."""
    digest = blake2b(b"%d %d %d" % (seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def sample(
    logits: torch.Tensor, chunks: list[Chunk], choose: Callable[[torch.Tensor, list[Draw]], torch.Tensor]
) -> Callable[[], list[Sample]]:
    """Launches the work, and gives a function that waits for a sample of each row. No row affects another."""
    wanted = [chunk.sequence.job.sampling.logprobs for chunk in chunks]
    scored = [row for row, count in enumerate(wanted) if count is not None]
    width = min(logits.shape[1], max([_ALTERNATIVES, *filter(None, wanted)]))
    results = choose(logits, list(map(_draw, chunks))) if chunks else logits.new_empty(0)
    if scored:
        rows = upload(np.array(scored), logits.device)
        results = torch.cat([results.float(), _scores(logits[rows], results[rows].long(), width).flatten()])
    arrived = download(results)

    def samples() -> list[Sample]:
        numbers = arrived().tolist()
        chosen = [Sample(int(token_id)) for token_id in numbers[: len(chunks)]]
        for row, at in zip(scored, range(len(chunks), len(numbers), 1 + 2 * width), strict=True):
            count = min(wanted[row] or 0, width)
            ids, logprobs = numbers[at + 1 : at + 1 + count], numbers[at + 1 + width : at + 1 + width + count]
            chosen[row] = Sample(chosen[row].token_id, numbers[at], tuple(zip(map(int, ids), logprobs, strict=True)))
        return chosen

    return samples


def _draw(chunk: Chunk) -> Draw:
    job = chunk.sequence.job
    sampling = job.sampling
    temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0.0
    number = uniform(sampling.seed, sampling.choice, chunk.end - len(job.prompt))
    return Draw(number, temperature, sampling.top_p, sampling.top_k)


def _scores(logits: torch.Tensor, token_ids: torch.Tensor, width: int) -> torch.Tensor:
    """For each row: its token's logprob, the best ids, and their logprobs. float32 is exact for ids below 2**24."""
    logprobs = logits.float().log_softmax(1).nan_to_num_(nan=-9999.0, neginf=-9999.0)  # JSON has neither
    best = logprobs.topk(width)
    return torch.cat([logprobs.gather(1, token_ids[:, None]), best.indices.float(), best.values], dim=1)
