"""Draws a batch of tokens on the device, with no step that waits for the host."""

import numpy as np
import torch

from engine.device import upload
from engine.kernels.interface import Draw


def draw_tokens(logits: torch.Tensor, draws: list[Draw]) -> torch.Tensor:
    """As `Draw` describes. Ids stay within the vocabulary even if the logits are not numbers."""
    best, vocab = logits.argmax(1), logits.shape[1]
    warm = [draw for draw in draws if draw.temperature]
    if not warm:
        return best
    table = np.array([(u, temperature, p, k if 0 < k < vocab else vocab) for u, temperature, p, k in draws], np.float64)
    uniform, temperature, top_p, top_k = upload(table, logits.device).T[:, :, None]
    top = logits.gather(1, best[:, None])

    def weigh(values: torch.Tensor) -> torch.Tensor:
        return (values - top.double()).div_(temperature).exp_()

    weights = weigh(logits)
    if cut := [k for _, heat, p, k in table if heat and (p < 1 or k < vocab)]:
        # Only a top-p with no top-k needs the whole vocabulary sorted.
        count = int(max(cut))
        ranked = logits.sort(descending=True).values if count == vocab else logits.topk(count).values
        floor = ranked.gather(1, top_k.long().clamp(max=count) - 1)
        weights.masked_fill_((logits < floor) & (top_k < vocab), 0)
        if any(draw.top_p < 1 for draw in warm):
            last = (weigh(ranked).cumsum_(1)[:, :-1] < top_p * weights.sum(1, keepdim=True)).sum(1, keepdim=True)
            weights.masked_fill_((logits < ranked.gather(1, last)) & (top_p < 1), 0)
    running = weights.cumsum(1)
    # A device adds in parallel, so the running sum can seem to rise at a token that has no weight.
    passed = (running > uniform * running[:, -1:]) & (weights > 0)
    found, drawn = passed.max(1)
    return torch.where(found & (temperature[:, 0] > 0), drawn, best)
