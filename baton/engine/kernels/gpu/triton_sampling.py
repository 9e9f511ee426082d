"""The Triton kernels that process logits and sample tokens. They use float32 only, and sort nothing.

One program samples one row, by the rule of `SamplingMetadata`, in a few passes over it:

1. It finds the largest logit, which is all that greedy decoding needs.
2. For top-k, it searches for the k-th largest logit. The first pass leaves a bound that is usually exact.
3. It finds the winner among the tokens that are left, as if there were no top-p.
4. For top-p, it weighs the tokens that are likelier than the winner. If they fill the nucleus, the winner is outside
   it, and step 3 is repeated among them. That happens with a probability of at most 1 - p.
"""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
LOWEST_FLOAT = tl.constexpr(-3.4028234e38)
LOWEST_INT, HIGHEST_INT = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)
LINEAR_PASSES = tl.constexpr(3)
"""How many passes of the top-k search move up by one value, before it starts to bisect."""


@triton.jit
def penalize_repetition(
    logits: tl.tensor,
    starts: tl.tensor,
    token_ids: tl.tensor,
    penalties: tl.tensor,
    vocab: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    end, penalty = tl.load(starts + row + 1), tl.load(penalties + row)
    for first in range(tl.load(starts + row), end, tile):
        entries = first + tl.arange(0, tile)
        pointers = logits + row.to(tl.int64) * vocab + tl.load(token_ids + entries, entries < end, 0)
        values = tl.load(pointers, entries < end, 0.0)
        tl.store(pointers, tl.where(values > 0, values / penalty, values * penalty), entries < end)


@triton.jit
def add_biases(
    logits: tl.tensor,
    starts: tl.tensor,
    token_ids: tl.tensor,
    biases: tl.tensor,
    vocab: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    end = tl.load(starts + row + 1)
    for first in range(tl.load(starts + row), end, tile):
        entries = first + tl.arange(0, tile)
        pointers = logits + row.to(tl.int64) * vocab + tl.load(token_ids + entries, entries < end, 0)
        biased = tl.load(pointers, entries < end, 0.0) + tl.load(biases + entries, entries < end, 0.0)
        tl.store(pointers, biased, entries < end)


@triton.jit
def apply_bitmask(
    logits: tl.tensor, rows: tl.tensor, bitmask: tl.tensor, words: tl.constexpr, vocab: tl.constexpr, tile: tl.constexpr
) -> None:
    mask_row, ids = tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    bits = tl.load(bitmask + mask_row * words + ids // 32, ids < vocab, -1) >> ids % 32
    tl.store(logits + tl.load(rows + mask_row).to(tl.int64) * vocab + ids, -INFINITY, (bits & 1) == 0)


@triton.jit
def sample(logits: tl.tensor, metadata: tl.tensor, tokens: tl.tensor, vocab: tl.constexpr, tile: tl.constexpr) -> None:
    """Samples one token for each row. `metadata` comes from `pack_sampling_metadata`."""
    row, params = logits + tl.program_id(0).to(tl.int64) * vocab, metadata + 6 * tl.program_id(0)
    temperature, top_p = _load_float(params + 2), _load_float(params + 3)
    top_k, min_p = tl.load(params + 4), _load_float(params + 5)

    lane_tops, lane_ids = tl.full([tile], -INFINITY, tl.float32), tl.zeros([tile], tl.int32)
    for first in range(0, vocab, tile):
        values = _load_tile(row, first, vocab, tile)
        lane_ids = tl.where(values > lane_tops, first + tl.arange(0, tile), lane_ids)
        lane_tops = tl.maximum(lane_tops, values)
    top = tl.max(lane_tops, 0)
    token = tl.min(tl.where(lane_tops == top, lane_ids, vocab), 0)

    if (temperature > 0) & (tl.abs(top) < INFINITY):
        floor = tl.full([], LOWEST_FLOAT, tl.float32)
        if min_p > 0:
            floor = tl.minimum(top, top + temperature * tl.log(min_p))
        if (top_k > 0) & (top_k < vocab):
            floor = tl.maximum(floor, _kth_largest(row, top_k, lane_tops, vocab, tile))
        inv_temperature, nucleus_mass = 1 / temperature, tl.full([], INFINITY, tl.float32)
        is_sampled = tl.full([], 0, tl.int1)
        while not is_sampled:
            token, mass = _find_winner(row, params, floor, top, inv_temperature, vocab, tile)
            is_sampled = top_p >= 1
            if top_p < 1:
                nucleus_mass = tl.where(nucleus_mass < INFINITY, nucleus_mass, top_p * mass)
                likelier_mass, floor = _weigh_above(row, tl.load(row + token), top, inv_temperature, vocab, tile)
                is_sampled = (likelier_mass < nucleus_mass) | (floor > top)
    tl.store(tokens + tl.program_id(0), token)


@triton.jit
def _find_winner(
    row: tl.tensor,
    params: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    inv_temperature: tl.tensor,
    vocab: tl.constexpr,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the Gumbel-max winner among the logits from `floor` up, and the sum of their weights.

    Gumbel noise is minus the logarithm of an exponential variable, so the largest `weight / exponential` wins.
    """
    low_key, high_key = tl.load(params).to(tl.uint32, bitcast=True), tl.load(params + 1).to(tl.uint32, bitcast=True)
    lane_scores, lane_ids = tl.zeros([tile], tl.float32), tl.zeros([tile], tl.int32)
    lane_masses = tl.zeros([tile], tl.float32)
    for first in range(0, vocab, tile):
        ids, values = first + tl.arange(0, tile), _load_tile(row, first, vocab, tile)
        weights = tl.where(values >= floor, tl.exp((values - top) * inv_temperature), 0.0)
        bits = _mix(_mix(ids.to(tl.uint32) + low_key) ^ high_key)
        uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
        # The series is for small values, which 1 - uniform would round away.
        scores = weights / tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform))
        lane_ids = tl.where(scores > lane_scores, ids, lane_ids)
        lane_scores = tl.maximum(lane_scores, scores)
        lane_masses += weights
    return tl.min(tl.where(lane_scores == tl.max(lane_scores, 0), lane_ids, vocab - 1), 0), tl.sum(lane_masses, 0)


@triton.jit
def _weigh_above(
    row: tl.tensor,
    limit: tl.tensor,
    top: tl.tensor,
    inv_temperature: tl.tensor,
    vocab: tl.constexpr,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the sum of the weights of the logits above `limit`, and the smallest of those logits."""
    lane_masses, lane_floors = tl.zeros([tile], tl.float32), tl.full([tile], INFINITY, tl.float32)
    for first in range(0, vocab, tile):
        values = _load_tile(row, first, vocab, tile)
        lane_masses += tl.where(values > limit, tl.exp((values - top) * inv_temperature), 0.0)
        lane_floors = tl.minimum(lane_floors, tl.where(values > limit, values, INFINITY))
    return tl.sum(lane_masses, 0), tl.min(lane_floors, 0)


@triton.jit
def _kth_largest(
    row: tl.tensor, k: tl.tensor, lane_tops: tl.tensor, vocab: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    """Finds the k-th largest logit. It bisects integers that sort as the logits do, in about 32 passes at most."""
    lane_ranks = _in_order(lane_tops.to(tl.int32, bitcast=True))
    # The k-th largest of the lanes' tops is a lower bound. It is exact unless two of the k share a lane.
    low, high = tl.full([], LOWEST_INT, tl.int32), tl.max(lane_ranks, 0)
    while low < high:
        pivot = _middle(low, high)
        is_low = tl.sum((lane_ranks > pivot).to(tl.int32), 0) >= k
        low, high = tl.where(is_low, pivot + 1, low), tl.where(is_low, high, pivot)

    high, passes = tl.max(lane_ranks, 0), tl.full([], 0, tl.int32)
    while low < high:
        pivot = tl.where(passes < LINEAR_PASSES, low, _middle(low, high))
        counts = tl.zeros([tile], tl.int32)
        above, below = tl.full([tile], HIGHEST_INT, tl.int32), tl.full([tile], LOWEST_INT, tl.int32)
        for first in range(0, vocab, tile):
            ranks = _in_order(_load_tile(row, first, vocab, tile).to(tl.int32, bitcast=True))
            counts += (ranks > pivot).to(tl.int32)
            above = tl.where(ranks > pivot, tl.minimum(above, ranks), above)
            below = tl.where(ranks > pivot, below, tl.maximum(below, ranks))
        count = tl.sum(counts, 0)
        low = tl.where(count >= k, tl.min(above, 0), low)
        high = tl.where(count > k, high, tl.where(count == k, low, tl.max(below, 0)))
        passes += 1
    return _in_order(high).to(tl.float32, bitcast=True)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Returns the mean, rounded down, without overflow."""
    return (low >> 1) + (high >> 1) + (low & high & 1)


@triton.jit
def _in_order(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer that compares as the float does, or such an integer back."""
    return bits ^ (bits >> 31 & HIGHEST_INT)


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ words >> 16) * 0x85EBCA6B
    words = (words ^ words >> 13) * 0xC2B2AE35
    return words ^ words >> 16


@triton.jit
def _load_tile(row: tl.tensor, first: tl.tensor, vocab: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    """Loads a tile of logits. A NaN is read as -inf, because it would keep a search from ending."""
    ids = first + tl.arange(0, tile)
    values = tl.load(row + ids, ids < vocab, -INFINITY).to(tl.float32)
    return tl.where(values == values, values, -INFINITY)


@triton.jit
def _load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)
