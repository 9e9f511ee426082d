"""Searches for the smallest pools that meet the latency targets, assuming that more workers never do worse."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple


class Pools(NamedTuple):
    """The sizes of the prefill and decode pools."""

    prefill: int
    decode: int

    def __str__(self) -> str:
        return f"--prefill {self.prefill} --decode {self.decode}"


def _fewest(passes: Callable[[int], bool], limit: int) -> int:
    """Returns the smallest count up to `limit` that passes, or `limit + 1` if none does."""
    if limit < 1 or not passes(limit):
        return limit + 1
    return 1 + bisect_left(range(1, limit), True, key=passes)


def smallest_colocated(budget: int, passes: Callable[[Pools], bool]) -> Pools | None:
    """Returns the fewest workers that pass when each does both prefill and decode, or None if `budget` is too few."""
    count = _fewest(lambda count: passes(Pools(0, count)), budget)
    return Pools(0, count) if count <= budget else None


def smallest_disaggregated(budget: int, passes: Callable[[Pools], bool]) -> Pools | None:
    """Returns the smallest separate prefill and decode pools that pass, or None if `budget` workers are too few."""
    passes = cache(passes)
    # What a pool needs while the other has plenty of workers is its lower bound. When both are near their bounds, they
    # can still delay each other, so the search goes on from there.
    prefill = _fewest(lambda count: passes(Pools(count, budget - 1)), budget - 1)
    decode = _fewest(lambda count: passes(Pools(budget - 1, count)), budget - prefill)
    tries = (
        Pools(prefill + more, decode + spare - more)
        for spare in range(budget - prefill - decode + 1)
        for more in sorted({spare, spare // 2, 0}, reverse=True)
    )
    return next(filter(passes, tries), None)
