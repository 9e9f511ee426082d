"""Multiplies 16-bit activations by FP8 weights (W8A16). It dequantizes in registers, so any GPU can run it."""

import torch
import triton
import triton.language as tl

from baton.engine.quantization.formats import Fp8Weight

_TILE_COLUMNS = 64
_DEPTHS = (128, 64, 32, 16)


def tile_depth(weight: Fp8Weight) -> int | None:
    """Returns the deepest tile that stays within one group of scales, or None if there is none."""
    return next((depth for depth in _DEPTHS if weight.scales.shape[1] == 1 or weight.group % depth == 0), None)


def scaled_linear(x: torch.Tensor, weight: Fp8Weight) -> torch.Tensor:
    columns, depth = weight.values.shape
    out, rows = x.new_empty(*x.shape[:-1], columns), x.numel() // depth
    is_float32 = (
        x.dtype == torch.float32
    )  # Float32 is multiplied without tensor cores, which takes many more registers.
    tile_rows = 16 if rows <= 16 or is_float32 else 64
    if rows:
        multiply[(triton.cdiv(rows, tile_rows), triton.cdiv(columns, _TILE_COLUMNS))](
            *(x.contiguous(), weight.values.view(torch.uint8), weight.scales, out, rows),
            columns=columns,
            depth=depth,
            group=weight.group,
            groups=weight.scales.shape[1],
            tile_rows=tile_rows,
            tile_columns=_TILE_COLUMNS,
            tile_depth=min(tile_depth(weight) or 0, 16 if is_float32 else 128),
            num_stages=3,
        )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def multiply(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    columns: tl.constexpr,
    depth: tl.constexpr,
    group: tl.constexpr,
    groups: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)).to(tl.int64)[:, None]
    outputs = (tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)).to(tl.int64)[None, :]
    total = tl.zeros([tile_rows, tile_columns], tl.float32)
    for first in range(0, depth, tile_depth):
        inputs = first + tl.arange(0, tile_depth)
        left = tl.load(x + rows * depth + inputs[None, :], (rows < num_rows) & (inputs[None, :] < depth), 0.0)
        bits = tl.load(values + outputs * depth + inputs[:, None], (outputs < columns) & (inputs[:, None] < depth), 0)
        # Shifted into a float16's fields, the bits of an E4M3 give its value divided by 256.
        moved = (bits.to(tl.int32) & 0x7F) << 7 | (bits.to(tl.int32) & 0x80) << 8
        right = moved.to(tl.uint16).to(tl.float16, bitcast=True).to(left.dtype)
        scale = tl.load(scales + outputs * groups + first // group, outputs < columns, 0.0)
        total += tl.dot(left, right, input_precision="ieee") * (256 * scale)
    tl.store(out + rows * columns + outputs, total.to(out.dtype.element_ty), (rows < num_rows) & (outputs < columns))
