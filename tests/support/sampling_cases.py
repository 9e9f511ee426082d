"""Inputs on which samplers go wrong."""

import random

import torch

from baton.engine.kernels.sampling import SamplingMetadata


def awkward_logits(rows, size):
    """Peaked and flat rows, rows with many ties, and rows that a grammar has mostly or half ruled out."""
    logits = torch.randn(rows, size, generator=torch.Generator().manual_seed(size)) * 4
    logits[::7] /= 20
    logits[::3] = logits[::3].round()
    logits[::5, 1::2] = -torch.inf
    logits[::11, 3:] = -torch.inf
    return logits


def random_draws(count, seed):
    rng = random.Random(seed)
    options = [0, 0.25, 1, 1, 2], [1, 1, 0.93, 0.47, 0], [0, 0, 1, 5, 40, 900], [0, 0, 0, 0.07, 1]
    return [SamplingMetadata(rng.getrandbits(64), *map(rng.choice, options)) for _ in range(count)]
