"""The Triton kernels that work on one token at a time. They compute in float32."""

import triton
import triton.language as tl


@triton.jit
def norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.constexpr, width: tl.constexpr, tile: tl.constexpr
) -> None:
    columns = tl.arange(0, tile)
    places, there = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    row = tl.load(x + places, there, 0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, 0) / width + eps) * tl.load(weight + columns, there, 0.0).to(tl.float32)
    tl.store(out + places, row.to(out.dtype.element_ty), there)


@triton.jit
def activate(gate_up: tl.tensor, out: tl.tensor, width: tl.constexpr, tile: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    gates, there = gate_up + 2 * row * width + columns, columns < width
    gate, up = tl.load(gates, there, 0.0).to(tl.float32), tl.load(gates + width, there, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), there)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    cache: tl.tensor,
    rotations: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    key_factor: tl.tensor,
    value_factor: tl.tensor,
    rotates: tl.constexpr,
    eps: tl.constexpr,
    has_norms: tl.constexpr,
    limit: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    half: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_half: tl.constexpr,
) -> None:
    """Queries are rotated in place. Keys, rotated, and values go to the cache, scaled and within its range."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * tile_heads + tl.arange(0, tile_heads))[:, None]
    dims = tl.arange(0, tile_half)[None, :]
    there = (head < heads + 2 * kv_heads) & (dims < half)
    is_query, is_value = head < heads, head >= heads + kv_heads
    places = qkv + (row * (heads + 2 * kv_heads) + head) * 2 * half + dims
    first, second = tl.load(places, there, 0.0).to(tl.float32), tl.load(places + half, there, 0.0).to(tl.float32)
    a, b = first, second
    if has_norms:
        factor = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * half) + eps)[:, None]
        a *= factor * tl.where(is_query, _half_row(query_norm, dims, half), _half_row(key_norm, dims, half))
        b *= factor * tl.where(
            is_query, _half_row(query_norm + half, dims, half), _half_row(key_norm + half, dims, half)
        )
    if rotates:
        angles = rotations + tl.load(positions + row).to(tl.int64) * 2 * half
        cosines, sines = _half_row(angles, dims, half), _half_row(angles + half, dims, half)
        first = tl.where(is_value, first, a * cosines - b * sines)
        second = tl.where(is_value, second, b * cosines + a * sines)
        tl.store(places, first.to(qkv.dtype.element_ty), there & is_query)
        tl.store(places + half, second.to(qkv.dtype.element_ty), there & is_query)
    cached, kept = (
        cache + (tl.load(slots + row) * 2 * kv_heads + head - heads) * 2 * half + dims,
        there & (head >= heads),
    )
    factors = tl.where(is_value, value_factor, key_factor)
    first, second = first * factors, second * factors
    if limit > 0:  # only FP8 clamps, since that would hide an overflow or a NaN from the logits
        first, second = tl.clamp(first, -limit, limit), tl.clamp(second, -limit, limit)
    tl.store(cached, first.to(cache.dtype.element_ty), kept)
    tl.store(cached + half, second.to(cache.dtype.element_ty), kept)


@triton.jit
def _half_row(start: tl.tensor, dims: tl.tensor, half: tl.constexpr) -> tl.tensor:
    return tl.load(start + dims, dims < half, 0.0).to(tl.float32)
