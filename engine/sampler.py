"""Turns a step's logits into tokens."""

from collections.abc import Callable
from hashlib import blake2b

import torch

from engine.kernels.interface import Draw
from engine.sequence import Sequence
from protocol.jobs import Sample

_COLDEST = 1e-5


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that any worker can work out again, with no state to carry."""
    digest = blake2b(b"%d %d %d" % (seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def sample(
    logits: torch.Tensor, sequences: list[Sequence], choose: Callable[[torch.Tensor, list[Draw]], list[int]]
) -> list[Sample]:
    """A sample for each row. No row affects another."""
    token_ids = choose(logits, [_draw(sequence) for sequence in sequences])
    return [
        Sample(token_id) if (count := sequence.job.sampling.logprobs) is None else _scored(logits[row], token_id, count)
        for row, (sequence, token_id) in enumerate(zip(sequences, token_ids, strict=True))
    ]


def _draw(sequence: Sequence) -> Draw:
    sampling = sequence.job.sampling
    temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0.0
    number = uniform(sampling.seed, sampling.choice, sequence.next_position)
    return Draw(number, temperature, sampling.top_p, sampling.top_k)


def _scored(logits: torch.Tensor, token_id: int, num_alternatives: int) -> Sample:
    logprobs = logits.log_softmax(0).nan_to_num(nan=-9999.0, neginf=-9999.0)  # JSON has neither
    best = logprobs.topk(min(num_alternatives, len(logprobs)))
    return Sample(
        token_id, float(logprobs[token_id]), tuple(zip(best.indices.tolist(), best.values.tolist(), strict=True))
    )
