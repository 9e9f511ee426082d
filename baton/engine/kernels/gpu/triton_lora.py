"""The two Triton kernels of a LoRA update: `shrink` multiplies by an adapter's A, and `expand` by its B.

They find each row's adapter through tables of addresses on the device, which `lora.py` describes. So one launch serves
any mix of adapters and ranks, and a CUDA graph goes on working when adapters are loaded or dropped.
"""

import triton
import triton.language as tl

TILE_ROWS = tl.constexpr(16)
CHUNK_RANK = tl.constexpr(16)
CHUNK_WORDS = tl.constexpr(5)


@triton.jit(do_not_specialize=["site", "splits"])
def shrink(
    x: tl.tensor,
    tiles: tl.tensor,
    low_rank: tl.tensor,
    site: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    tile_depth: tl.constexpr,
) -> None:
    """`low_rank` is [row, split, width]. Each split sums over a part of the inputs, and `expand` adds them in order."""
    split, ranks = tl.program_id(2), tl.arange(0, CHUNK_RANK)
    for tile in range(tl.program_id(0), tl.load(tiles).to(tl.int32), tl.num_programs(0)):
        rows, is_live, chunks, num_chunks = _read_tile(tiles, tile, site)
        for number in range(tl.program_id(1), num_chunks, tl.num_programs(1)):
            chunk = chunks + CHUNK_WORDS * number
            down = tl.multiple_of(tl.load(chunk).to(tl.pointer_type(x.dtype.element_ty)), 16)
            total = tl.zeros([TILE_ROWS, CHUNK_RANK], tl.float32)
            for first in range(split * tile_depth, depth, splits * tile_depth):
                inputs = first + tl.arange(0, tile_depth)
                left = tl.load(x + rows * depth + inputs[None, :], is_live & (inputs[None, :] < depth), 0.0)
                right = tl.load(down + ranks[None, :] * depth + inputs[:, None], inputs[:, None] < depth, 0.0)
                total = tl.dot(left, right, total, input_precision="ieee")
            scale = tl.load(chunk + 4).to(tl.int32).to(tl.float32, bitcast=True)
            pointers = low_rank + (rows * splits + split) * width + number * CHUNK_RANK + ranks[None, :]
            tl.store(pointers, total * scale, is_live)


@triton.jit(do_not_specialize=["site", "splits"])
def expand(
    low_rank: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    site: tl.tensor,
    num_columns: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    tile_columns: tl.constexpr,
) -> None:
    """Multiplies the result of `shrink` by each adapter's B, and adds that to `out`."""
    first_column, ranks = tl.program_id(1) * tile_columns, tl.arange(0, CHUNK_RANK)
    columns = (first_column + tl.arange(0, tile_columns))[None, :]
    for tile in range(tl.program_id(0), tl.load(tiles).to(tl.int32), tl.num_programs(0)):
        rows, is_live, chunks, num_chunks = _read_tile(tiles, tile, site)
        total = tl.zeros([TILE_ROWS, tile_columns], tl.float32)
        for number in range(num_chunks):
            chunk = chunks + CHUNK_WORDS * number
            start, end = tl.load(chunk + 2).to(tl.int32), tl.load(chunk + 3).to(tl.int32)
            if (start < first_column + tile_columns) & (first_column < end):
                left = tl.zeros([TILE_ROWS, CHUNK_RANK], tl.float32)
                for split in range(splits):
                    parts = low_rank + (rows * splits + split) * width + number * CHUNK_RANK + ranks[None, :]
                    left += tl.load(parts, is_live, 0.0)
                up = tl.multiple_of(tl.load(chunk + 1).to(tl.pointer_type(out.dtype.element_ty)), 16)
                is_own = (start <= columns) & (columns < end)
                right = tl.load(up + (columns - start) * CHUNK_RANK + ranks[:, None], is_own, 0.0)
                total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
        pointers, is_changed = out + rows * num_columns + columns, is_live & (columns < num_columns) & (num_chunks > 0)
        tl.store(
            pointers, (tl.load(pointers, is_changed, 0.0).to(tl.float32) + total).to(out.dtype.element_ty), is_changed
        )


@triton.jit
def _read_tile(tiles: tl.tensor, tile: tl.tensor, site: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the tile's row indices, their mask, and the address and number of its adapter's chunks for the site."""
    entry = tiles + 1 + 3 * tile
    rows = (tl.load(entry) + tl.arange(0, TILE_ROWS))[:, None]
    table = tl.load(entry + 2).to(tl.pointer_type(tl.int64))
    start, end = tl.load(table + site), tl.load(table + site + 1)
    return rows, rows < tl.load(entry + 1), table + start, ((end - start) // CHUNK_WORDS).to(tl.int32)
