"""Weights in fewer than 16 bits: Baton's own int8, and the FP8 and MXFP4 of checkpoints."""

import math
from typing import NamedTuple

import torch

_ROWS_AT_ONCE = 4096
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Integers and a column of scales, whose product is close to `weight`."""
    scales = weight.abs().amax(1, keepdim=True).float().clamp_(min=1e-30) / 127
    integers = torch.empty(weight.shape, dtype=torch.int8)
    for to, rows, scale in zip(*(each.split(_ROWS_AT_ONCE) for each in (integers, weight, scales)), strict=True):
        to.copy_((rows / scale).round_())
    return integers, scales


class Fp8Weight(NamedTuple):
    """An FP8 matrix. Each output has a float32 scale for every `group` inputs."""

    values: torch.Tensor
    scales: torch.Tensor
    group: int

    def narrow(self, dim: int, span: range) -> "Fp8Weight":
        values = self.values.narrow(dim, span.start, len(span))
        if dim == 0:
            return Fp8Weight(values, self.scales[span.start : span.stop], self.group)
        if self.scales.shape[1] == 1:
            return Fp8Weight(values, self.scales, len(span))
        group = math.gcd(self.group, span.start)
        return Fp8Weight(values, self.scales[:, torch.arange(span.start, span.stop, group) // self.group], group)


Weight = torch.Tensor | Fp8Weight
"""[outputs, inputs]"""


def dequantize(weight: Weight, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Only an FP8 matrix changes its type."""
    if not isinstance(weight, Fp8Weight):
        return weight
    groups = torch.arange(weight.values.shape[1]) // weight.group
    wide = torch.empty(weight.values.shape, dtype=dtype)
    for to, rows, scales in zip(*(each.split(_ROWS_AT_ONCE) for each in (wide, *weight[:2])), strict=True):
        to.copy_(rows.float() * scales[:, groups])
    return wide


def stack(parts: list[Weight]) -> Weight:
    """The outputs of all, as one matrix."""
    scaled = [part for part in parts if isinstance(part, Fp8Weight)]
    if len(scaled) < len(parts) or len({part.group for part in scaled}) > 1:
        return torch.cat([dequantize(part) for part in parts])
    return Fp8Weight(
        torch.cat([each.values for each in scaled]), torch.cat([each.scales for each in scaled]), scaled[0][2]
    )


def dequantize_mxfp4(blocks: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """[expert, output, block, 16 bytes] becomes [expert, input, output], which bfloat16 holds exactly."""
    values = torch.tensor([*_FP4, *(-value for value in _FP4)])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)  # the low half of a byte comes first
    wide = torch.empty(len(blocks), 32 * blocks.shape[2], blocks.shape[1], dtype=torch.bfloat16)
    for to, packed, powers in zip(wide, blocks, exponents, strict=True):
        to.copy_((pairs[packed.int()].flatten(2) * torch.exp2(powers[..., None] - 127.0)).flatten(1).T)
    return wide
