"""Quantizes weights to 8 or 4 bits as they load.

Each group of inputs is first rotated by a Hadamard matrix, and the kernels rotate the activations to match. That
spreads the outliers of both, so rounding the activations to 8 bits costs next to nothing. The sums here are exact, so
the result does not depend on the order in which a CPU adds.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch.nn import functional

INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
GROUP = 32
"""This many neighbouring inputs are rotated together. At 4 bits they also share a scale and a zero point."""
_HADAMARD = reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]], dtype=torch.float64)] * 5)
_VALUES_AT_ONCE = 1 << 17
"""So few stay in the CPU's cache through all the passes over them."""
_REFITS = 3
_FINE_STEPS = 4096
"""A group is fitted as whole numbers up to this, whose products with 4-bit values add up exactly in float32."""
_HALF = torch.finfo(torch.float16)


def _rotated_slices(weight: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yields some outputs at a time, rotated, as [output, group, input]. Zeros fill the last group."""
    count = max(1, _VALUES_AT_ONCE // weight.shape[1])
    for start in range(0, len(weight), count):
        rows = weight[start : start + count].double()
        if missing := -weight.shape[1] % GROUP:
            rows = functional.pad(rows, (0, missing))
        yield slice(start, start + count), (rows.unflatten(1, (-1, GROUP)) @ _HADAMARD).float()


class IntegerWeight(NamedTuple):
    """A rotated matrix, which is `output_scales * scales * (values - zeros)`. The values are [output, group, input].

    Only at 4 bits does each group have a scale and a zero point.
    """

    values: torch.Tensor
    output_scales: torch.Tensor
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None

    def dequantized(self, inputs: int) -> torch.Tensor:
        values = self.values.float()
        if self.scales is not None and self.zeros is not None:
            values = (values - self.zeros) * self.scales
        return (values @ _HADAMARD.float()).flatten(1)[:, :inputs] * self.output_scales


def quantize(weight: torch.Tensor, dtype: torch.dtype) -> IntegerWeight:
    """`dtype` is `torch.int8` or `INT4`."""
    outputs, num_groups = len(weight), -(-weight.shape[1] // GROUP)
    values = torch.empty(outputs, num_groups, GROUP, dtype=torch.int8)
    output_scales = torch.empty(outputs, 1, dtype=torch.float32)
    scales, zeros = torch.empty(2, outputs, num_groups, 1, dtype=torch.float16)
    for part, groups in _rotated_slices(weight):
        steps = groups.abs().amax((1, 2), keepdim=True).clamp_(min=1e-30) / 127
        output_scales[part] = steps[:, 0] / GROUP  # To rotate twice multiplies by the size of the group.
        groups /= steps
        if dtype == torch.int8:
            values[part] = groups.round_()
        else:
            values[part], scales[part], zeros[part] = _fit_4_bits(groups)
    return IntegerWeight(values, output_scales, *((scales, zeros) if dtype == INT4 else ()))


def _fit_4_bits(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Starts from each group's range, and then alternates between rounding and a least-squares fit of the grid."""
    unit = groups.abs().amax(-1, keepdim=True).clamp_(min=15 * _HALF.tiny) / _FINE_STEPS
    fine = groups.div_(unit).round_()
    low, total = fine.amin(-1, keepdim=True), fine.sum(-1, keepdim=True)
    least = _FINE_STEPS / 64  # This keeps a zero point small enough to be precise in float16.
    step = ((fine.amax(-1, keepdim=True) - low) / 15).clamp_(min=least)
    zeros = -low / step
    for _ in range(_REFITS):
        values = (fine / step).add_(zeros).round_().clamp_(0, 15)
        ones, squares, products = (each.sum(-1, keepdim=True) for each in (values, values * values, values * fine))
        step = ((GROUP * products - ones * total) / (GROUP * squares - ones * ones)).nan_to_num_(0).clamp_(min=least)
        zeros = (ones - total / step) / GROUP
    return fine.div_(step).add_(zeros).round_().clamp_(0, 15), step * unit, zeros


def rounded(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the values that a matrix has once it is stored as `dtype`."""
    return weight.to(dtype) if dtype.is_floating_point else quantize(weight, dtype).dequantized(weight.shape[1])


def table_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the type for embeddings and the LM head, which lose too much at 4 bits."""
    return torch.int8 if dtype == INT4 else dtype


def stored_bytes(num_values: int, dtype: torch.dtype) -> int:
    """At 4 bits, each group also has two float16 numbers."""
    return num_values * (GROUP // 2 + 4) // GROUP if dtype == INT4 else num_values * dtype.itemsize
