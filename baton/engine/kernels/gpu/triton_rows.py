"""The Triton kernels that work token by token: RMS norm, SiLU, RoPE and the KV cache write. They use float32."""

import triton
import triton.language as tl


@triton.jit
def norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.constexpr, width: tl.constexpr, tile: tl.constexpr
) -> None:
    columns = tl.arange(0, tile)
    pointers, in_range = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    row = tl.load(x + pointers, in_range, 0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, 0) / width + eps) * tl.load(weight + columns, in_range, 0.0).to(tl.float32)
    tl.store(out + pointers, row.to(out.dtype.element_ty), in_range)


@triton.jit
def activate(gate_up: tl.tensor, out: tl.tensor, width: tl.constexpr, tile: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    gates, in_range = gate_up + 2 * row * width + columns, columns < width
    gate, up = tl.load(gates, in_range, 0.0).to(tl.float32), tl.load(gates + width, in_range, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), in_range)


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
    """Applies RoPE to the queries in place and to the keys, and writes the scaled keys and values to the cache."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * tile_heads + tl.arange(0, tile_heads))[:, None]
    dims = tl.arange(0, tile_half)[None, :]
    in_range = (head < heads + 2 * kv_heads) & (dims < half)
    is_query, is_value = head < heads, head >= heads + kv_heads
    pointers = qkv + (row * (heads + 2 * kv_heads) + head) * 2 * half + dims
    first, second = (
        tl.load(pointers, in_range, 0.0).to(tl.float32),
        tl.load(pointers + half, in_range, 0.0).to(tl.float32),
    )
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
        tl.store(pointers, first.to(qkv.dtype.element_ty), in_range & is_query)
        tl.store(pointers + half, second.to(qkv.dtype.element_ty), in_range & is_query)
    cached, is_kv = (
        cache + (tl.load(slots + row) * 2 * kv_heads + head - heads) * 2 * half + dims,
        in_range & (head >= heads),
    )
    factors = tl.where(is_value, value_factor, key_factor)
    first, second = first * factors, second * factors
    if limit > 0:  # Only FP8 is clamped, because clamping hides an overflow or a NaN from the logits.
        first, second = tl.clamp(first, -limit, limit), tl.clamp(second, -limit, limit)
    tl.store(cached, first.to(cache.dtype.element_ty), is_kv)
    tl.store(cached + half, second.to(cache.dtype.element_ty), is_kv)


@triton.jit
def _half_row(start: tl.tensor, dims: tl.tensor, half: tl.constexpr) -> tl.tensor:
    return tl.load(start + dims, dims < half, 0.0).to(tl.float32)
