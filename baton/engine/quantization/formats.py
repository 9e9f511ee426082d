"""The formats that quantized checkpoints come in: FP8 and MXFP4."""

import math
from typing import NamedTuple

import torch

_ROWS_AT_ONCE = 4096
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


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
"""A weight matrix, plain or quantized, with the shape [outputs, inputs]."""


def dequantize(weight: Weight, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Dequantizes an FP8 matrix to `dtype`, and returns any other tensor unchanged."""
    if not isinstance(weight, Fp8Weight):
        return weight
    groups = torch.arange(weight.values.shape[1]) // weight.group
    result = torch.empty(weight.values.shape, dtype=dtype)
    for to, rows, scales in zip(*(each.split(_ROWS_AT_ONCE) for each in (result, *weight[:2])), strict=True):
        to.copy_(rows.float() * scales[:, groups])
    return result


def stack(parts: list[Weight]) -> Weight:
    """Fuses matrices along their outputs. The result stays in FP8 if all are FP8 with the same group size."""
    quantized = [part for part in parts if isinstance(part, Fp8Weight)]
    if len(quantized) < len(parts) or len({part.group for part in quantized}) > 1:
        return torch.cat([dequantize(part) for part in parts])
    return Fp8Weight(
        torch.cat([each.values for each in quantized]), torch.cat([each.scales for each in quantized]), quantized[0][2]
    )


def dequantize_mxfp4(blocks: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """Dequantizes [expert, output, block, 16 bytes] to [expert, input, output] in bfloat16, which is exact."""
    values = torch.tensor([*_FP4, *(-value for value in _FP4)])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)  # A byte's low nibble comes first.
    result = torch.empty(len(blocks), 32 * blocks.shape[2], blocks.shape[1], dtype=torch.bfloat16)
    for to, packed, powers in zip(result, blocks, exponents, strict=True):
        to.copy_((pairs[packed.int()].flatten(2) * torch.exp2(powers[..., None] - 127.0)).flatten(1).T)
    return result
