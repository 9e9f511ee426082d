"""Weights as 8-bit integers, with one scale for each output."""

import torch

_ROWS_AT_ONCE = 4096


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Integers and a column of scales, whose product is close to `weight`."""
    scales = weight.abs().amax(1, keepdim=True).float().clamp_(min=1e-30) / 127
    integers = torch.empty(weight.shape, dtype=torch.int8)
    for to, rows, scale in zip(*(each.split(_ROWS_AT_ONCE) for each in (integers, weight, scales)), strict=True):
        to.copy_((rows / scale).round_())
    return integers, scales
